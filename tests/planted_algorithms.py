"""Predictors whose algorithm is known, for a Markov mixture whose tokens are its states.

They are written without the statistics of mixlens, so that they can test them.
"""

import torch
import torch.nn.functional as F

import mixlens as ml


def causal(function):
    function.causal = True
    return function


def sharpened(predictor, factor):
    return causal(lambda tokens: factor * predictor(tokens))


def blend(*weighted):
    """Pairs of a weight and a predictor, mixed in probability space."""
    return causal(lambda tokens: sum(w * f(tokens).softmax(-1) for w, f in weighted).log())


def by_age(length, window=None, decay=1.0):
    """[now, then]: the weight of a token at position `then`."""
    age = torch.arange(length)[:, None] - torch.arange(length)
    return ((age >= 0) & (age < (window or length))) * decay ** age.clamp(min=0).float()


def counting(k, lags=(0,), window=None, decay=1.0):
    """Predict what came next wherever the tokens at `lags` before were as they are now.

    No lags give UICL, (0,) gives BICL, (0, 1) counts trigrams, and (1,) is a chain of lag 2.
    """

    def predict(tokens):
        length = tokens.shape[1]
        weights = by_age(length, window, decay).expand(len(tokens), -1, -1)
        for lag in lags:
            now = F.pad(tokens, (lag, 0), value=-1)[:, :length]
            then = F.pad(tokens, (lag + 1, 0), value=-2)[:, :length]
            weights = weights * (now[:, :, None] == then[:, None, :])
        return (weights @ F.one_hot(tokens, k).float() + 1).log()

    return causal(predict)


def forgetful_bayes(task, window=None, decay=1.0):
    """Bayes over the training matrices, from recent transitions."""
    matrices = task.matrices.float()

    def predict(tokens):
        steps = matrices.log().permute(1, 2, 0)[tokens[:, :-1], tokens[:, 1:]]
        evidence = by_age(tokens.shape[1], window, decay) @ F.pad(steps, (0, 0, 1, 0))
        rows = matrices.transpose(0, 1)[tokens]
        return torch.einsum("bpn,bpnk->bpk", evidence.softmax(-1), rows).log()

    return causal(predict)


def lagged_row(matrix, lag):
    """The row of a fixed matrix for the token `lag` before the last."""
    return causal(
        lambda tokens: matrix.float().log()[F.pad(tokens, (lag, 0))[:, : tokens.shape[1]]]
    )


def hashed(k):
    """A fixed random function of the whole context, which no summary of it predicts."""
    table = torch.randn(10007, k, generator=torch.Generator().manual_seed(0))

    def predict(tokens):
        state, states = torch.zeros(len(tokens), dtype=torch.long), []
        for column in tokens.T:
            state = (state * 48271 + column + 1) % (2**31 - 1)
            states.append(state)
        return table[torch.stack(states, dim=1) % len(table)]

    return causal(predict)


def third_of(task):
    return ml.MarkovMixture.from_matrices(
        task.matrices[: -(-task.n_chains // 3)], length=task.length
    )


def foreign_to(task):
    return ml.MarkovMixture.from_matrices(
        task.fresh_matrices(task.n_chains, seed=99), length=task.length
    )


def planted_algorithms(task):
    """By name: the predictor, and the statistic that it reads."""
    k, four = task.n_states, task.mechanisms()
    return {
        "mean matrix": (lagged_row(task.matrices.mean(0), 0), "token"),
        "UICL": (four["UICL"], "unigram"),
        "ULBA": (four["ULBA"], "unigram"),
        "BICL": (four["BICL"], "successors"),
        "BLBA": (four["BLBA"], "bigram"),
        "sharpened BICL": (sharpened(four["BICL"], 1.5), "successors"),
        "tempered BLBA": (task.tempered(4.0), "bigram"),
        "windowed UICL": (counting(k, (), window=12), "windowed unigram"),
        "windowed BICL": (counting(k, window=20), "windowed successors"),
        "windowed BLBA": (forgetful_bayes(task, window=17), "windowed bigram"),
        "recency-weighted UICL": (counting(k, (), decay=0.9), "recency-weighted unigram"),
        "recency-weighted BICL": (counting(k, decay=0.95), "recency-weighted successors"),
        "trigram ICL": (counting(k, (0, 1)), "trigram successors"),
        "lag-2 ICL": (counting(k, (1,)), "lagged successors"),
        "lag-2 matrix": (lagged_row(task.matrices[0], 1), "lagged token"),
        "Bayes over a third": (third_of(task).bayes, "bigram"),
        "Bayes over a foreign pool": (foreign_to(task).bayes, "bigram"),
        "hash": (hashed(k), "none of these"),
    }
