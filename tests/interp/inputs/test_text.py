"""Text, answers and labels, against the tokenizer's own ids and the model's own logits."""

import copy
import itertools

import pandas as pd
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers

import mixlens as ml
from mixlens.models.lens import is_hooked_transformer
from tests.tiny_families import tiny_model

pytestmark = pytest.mark.filterwarnings(
    "error::mixlens.MixlensWarning", "ignore:.*interval:mixlens.MixlensWarning"
)
WORDS = ["<s>", "</s>", "<unk>", "a", "b", "c", "Ġa", "Ġb", "Ġc", "Ġ", "1", "2", "Ġ1", "Ġ2"]
START = {"bos_token": "<s>", "eos_token": "<s>"}


@pytest.fixture(scope="module")
def with_tokenizer(random_model, tmp_path_factory):
    """Makes a model whose tokenizer joins spaces to words, and returns the untouched tokenizer too."""

    def make(template=None, **special):
        vocabulary = {word: index for index, word in enumerate(WORDS)}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        words.decoder = tokenizers.decoders.ByteLevel()
        if template:
            marks = [("<s>", 0), ("</s>", 1)]
            words.post_processor = tokenizers.processors.TemplateProcessing(
                template, special_tokens=marks
            )
        folder = tmp_path_factory.mktemp("tokenizer")
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(
            folder
        )
        own = transformers.AutoTokenizer.from_pretrained(folder)
        model = random_model(d_vocab=len(WORDS))
        if is_hooked_transformer(model):
            model.set_tokenizer(copy.deepcopy(own))
        else:
            model.tokenizer = copy.deepcopy(own)
        return model, own

    return make


@pytest.fixture(scope="module")
def model(with_tokenizer):
    return with_tokenizer(**START)[0]


def test_attention_maps_spell_the_text_and_what_prompts_share(model):
    maps = ml.attention_maps(model, ["a b c a", "a c c", "a b"], n_sequences=3)
    assert maps["word"].values.tolist() == ["<s>", "a", " b", " c", " a"]
    assert maps["shared_word"].values.tolist() == ["<s>", "a", "", " c", " a"]
    ax = ml.plots.attention_map(maps, layer=1, head=0, variable="mean_attention")
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["<s>", "a", "#2", "␣c", "␣a"]
    assert (ax.images[0].get_array() == maps["mean_attention"].values[1, 0]).all()


def loss_of(model, *rows):
    logits = torch.cat([model(torch.tensor([row]))[0, :-1] for row in rows])
    targets = torch.tensor([token for row in rows for token in row[1:]])
    return pytest.approx(F.cross_entropy(logits, targets).item(), abs=1e-5)


def baseline(model, data, metric="logit_diff", **options):
    result = ml.ablate(model, data, "0.0", ablation="zero", metric=metric, **options)
    return result["baseline_by_prompt"].values.tolist()


@pytest.mark.parametrize(
    ("text", "bos", "tokens", "added"),
    [
        ("a b c", None, [0, 3, 7, 8], 1),
        ("a b c", False, [3, 7, 8], 0),
        *[("<s>a b c", bos, [0, 3, 7, 8], 0) for bos in (None, True, False)],
    ],
)
def test_start_token_comes_once_and_is_recorded(model, text, bos, tokens, added):
    result = ml.loss(model, [text], bos=bos)
    assert result["loss"].item() == loss_of(model, tokens)
    assert ml.provenance(result)["settings"]["data"]["start_token"]["added_to"] == added
    assert baseline(model, [text], "loss", bos=bos) == [loss_of(model, tokens)]
    assert ml.attention_maps(model, text, bos=bos)["token"].values.tolist() == tokens
    assert ml.decode(model, [text], max_new_tokens=1, bos=bos).tokens[0, :-1].tolist() == tokens


@pytest.mark.filterwarnings("ignore:the reference has")
def test_references_follow_bos(model):
    tokens = torch.tensor([[3, 7, 8]])
    letters = list(itertools.product(range(3), repeat=3))
    texts = [" ".join("abc"[letter] for letter in row) for row in letters]
    ids = [[3 + first, 6 + second, 6 + third] for first, second, third in letters]
    for value in (ml.Knockout("0.1", ablation="mean"), ml.Circuit("0.1")):
        from_text = value.apply(model, texts, bos=False)(tokens)
        assert torch.equal(from_text, value.apply(model, ids)(tokens))


@pytest.mark.parametrize("special", [{}, {"eos_token": "</s>"}])
def test_no_start_token_is_invented(with_tokenizer, special):
    model, own = with_tokenizer(**special)
    assert ml.loss(model, ["a b c"])["loss"].item() == loss_of(model, own.encode("a b c"))
    with pytest.raises(ml.MixlensError, match="no start token"):
        ml.loss(model, ["a b c"], bos=True)


@pytest.mark.parametrize(
    ("template", "special"),
    [
        ("$A </s>", {"eos_token": "</s>"}),
        ("<s> $A </s>", {"bos_token": "<s>"}),
        ("<s> $A </s>", {}),
    ],
)
def test_a_tokenizers_own_template_stays(with_tokenizer, template, special):
    model, own = with_tokenizer(template, **special)
    for bos, tokens in [(None, own.encode("a b")), (False, [3, 7, 1])]:
        with pytest.warns(ml.MixlensWarning, match="end token"):
            assert ml.loss(model, ["a b"], bos=bos)["loss"].item() == loss_of(model, tokens)


def test_unknown_words(model):
    with pytest.raises(ml.MixlensError, match="' zebra' is outside the tokenizer's vocabulary"):
        baseline(model, ["a b"], answers=[" zebra", " a"])
    with pytest.warns(ml.MixlensWarning, match="1 of 2 prompts hold text outside"):
        ml.loss(model, ["a b", "a zebra"])


def test_spaces(model):
    with pytest.raises(ml.MixlensError, match="write ' a' for the word"):
        baseline(model, ["a b"], answers=["a", " c"])
    with pytest.warns(ml.MixlensWarning, match="1 of 2 prompts end in a space"):
        baseline(model, ["a b ", "a"], answers=[" a", " c"])


@pytest.fixture(scope="module")
def llama():
    """Its tokenizer puts a space before a text, merges "1" and "2", and has a pad token."""
    vocab = {piece: i for i, piece in enumerate(["<unk>", "<s>", "</s>", "<pad>", *'▁"ab123'])}
    merges = [("▁", "a"), ("▁", "b"), ("1", "2")]
    vocab |= {left + right: len(vocab) + i for i, (left, right) in enumerate(merges)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocab, merges=merges, pad_token="<pad>")
    return ml.wrap(tiny_model("llama"), tokenizer=tokenizer)


def test_an_answer_is_the_token_that_follows_its_prompt(llama):
    encode, prompts = llama.tokenizer.encode, ['a "', 'b b "']
    for words, data in (("a", "b"), prompts), ((" a", " b"), [encode(text) for text in prompts]):
        ids = [[encode(text + word)[-1] for word in words] for text in prompts]
        logits = [llama(torch.tensor([encode(text)]))[0, -1].detach() for text in prompts]
        expected = [
            float(x[right] - x[wrong]) for x, (right, wrong) in zip(logits, ids, strict=True)
        ]
        assert baseline(llama, data, answers=list(words)) == pytest.approx(expected, abs=1e-5)
        loss = ml.loss(llama, data, labels=[words[0]] * 2, positions=-1)["loss"]
        assert (
            loss == ml.loss(llama, data, labels=[right for right, _ in ids], positions=-1)["loss"]
        )
    assert encode("a")[-1] != encode('"a')[-1]


@pytest.mark.parametrize(
    ("prompt", "answers", "message"),
    [
        ("a 1", ["3", "2"], "'2' merges with the end of its prompt"),
        ("a b", ["a", " b"], "'a' would run into"),
        ('a "', ["33", "1"], "'33' is 2 tokens"),
    ],
)
def test_an_answer_that_is_no_next_token_is_refused(llama, prompt, answers, message):
    with pytest.raises(ml.MixlensError, match=message):
        baseline(llama, [prompt], answers=answers)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_tokenizers_own_padding_is_left_out(llama, side):
    texts = ["a b", "b a 1 a b", "a 3 b"]
    padded = llama.tokenizer(texts, padding=True, padding_side=side, return_tensors="pt").input_ids
    expected = loss_of(llama, *llama.tokenizer(texts).input_ids)
    assert ml.loss(llama, padded)["loss"].item() == expected
    assert ml.loss(llama, padded, pad_token=-1)["loss"].item() == loss_of(llama, *padded.tolist())


@pytest.mark.parametrize(
    ("padded", "bare"),
    [
        ([[1, 6, 7, 8], [1, 7, 2, 2]], [1, 7]),
        ([[1, 6, 7, 8], [1, 7, 6, 2]], [1, 7, 6]),
        ([[1, 6, 2, 8], [2, 1, 7, 6]], [1, 7, 6]),
    ],
)
def test_padding_with_the_end_token_is_refused(llama, padded, bare):
    with pytest.raises(ml.MixlensError, match="give pad_token=2"):
        ml.loss(llama, padded)
    assert ml.loss(llama, padded, pad_token=2)["loss"].item() == loss_of(llama, padded[0], bare)


def test_an_end_token_after_every_prompt_is_no_padding(llama):
    ended = [[1, 6, 7, 2], [1, 7, 8, 2]]
    assert ml.loss(llama, ended)["loss"].item() == loss_of(llama, *ended)


def test_padding_that_may_have_a_meaning_is_refused(model):
    """This tokenizer pads with its end token, which also divides documents."""
    padded = [[3, 7, 0, 4, 6], [4, 6, 8, 0, 0]]
    with pytest.raises(ml.MixlensError, match="give pad_token=0"):
        ml.loss(model, padded)
    assert ml.loss(model, padded, pad_token=0)["loss"].item() == loss_of(
        model, padded[0], [4, 6, 8]
    )
    packed = [[3, 7, 0, 4, 6], [4, 6, 8, 7, 0]]
    assert ml.loss(model, packed)["loss"].item() == loss_of(model, *packed)


@pytest.mark.parametrize("template", [None, "<s> $A"])
def test_a_hugging_face_model_reads_what_its_tokenizer_gives(with_tokenizer, template):
    own, module = with_tokenizer(template, **START)[1], tiny_model("llama")
    model = ml.wrap(module, tokenizer=own)
    assert ml.loss(model, ["a b c"])["loss"].item() == loss_of(model, own.encode("a b c"))
    assert ml.loss(model, ["a b c"], bos=True)["loss"].item() == loss_of(model, [0, 3, 7, 8])
    assert ml.loss(model, ["a b c"], bos=False)["loss"].item() == loss_of(model, [3, 7, 8])
    with pytest.raises(ml.MixlensError, match="only to text"):
        ml.loss(model, [[3, 7, 8]], bos=True)


class Column:
    """Like a column of a Hugging Face dataset, it is no list."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


@pytest.mark.parametrize("kind", [Column, pd.Series])
def test_any_sequence_is_a_list(model, kind):
    rows, words = [[0, 3, 7], [0, 4, 6, 8], [0, 5]], [(" a", " b")] * 3
    for data in rows, ["a b", "b a c", "c"]:
        assert ml.loss(model, kind(data))["loss"].item() == loss_of(model, *rows)
        labelled = [
            ml.loss(model, f(data), labels=f([3, 4, 5]), positions=-1) for f in (kind, list)
        ]
        assert labelled[0]["loss"] == labelled[1]["loss"]
        assert baseline(model, data, answers=kind(words)) == baseline(model, data, answers=words)


def test_unequal_pairs_are_named(model):
    with pytest.raises(ml.MixlensError, match=r"prompt 1 has 3 tokens .*'b b c'\) has 4"):
        ml.circuits.patch(model, ["a b c", "a b"], ["b b c", "b b c"])


@pytest.mark.parametrize("padded", [[[0, 3, 7, 8], [0, 4, 6, 0]], [[0, 3, 7, 8], [0, 0, 4, 6]]])
def test_pad_token_that_is_the_start_token(model, random_model, padded):
    whole, cut = loss_of(model, [0, 3, 7, 8], [0, 4, 6]), loss_of(model, [3, 7, 8], [4, 6])
    assert ml.loss(model, padded, pad_token=0)["loss"].item() == whole
    assert ml.ablate(model, padded, "0.0", ablation="zero", pad_token=0)["baseline"].item() == whole
    assert ml.loss(model, padded, pad_token=0, bos=False)["loss"].item() == cut
    assert ml.loss(model, ["a b c", "b a"], pad_token=0)["loss"].item() == whole
    bare = random_model(d_vocab=len(WORDS))
    with pytest.raises(ml.MixlensError, match="may be the start token"):
        ml.loss(bare, padded, pad_token=0)
    assert ml.loss(bare, padded, pad_token=0, bos=True)["loss"].item() == whole


def test_pad_token_inside_a_prompt(model):
    with pytest.warns(ml.MixlensWarning, match="between other tokens"):
        ml.loss(model, [[3, 1, 7, 1]], pad_token=1)


def test_collator_labels(model, random_model):
    tokens = torch.tensor([[3, 7, 8, 6, 7], [4, 6, 8, 1, 1]])
    labels = tokens.where(tokens != 1, -100)
    result = ml.loss(model, tokens, labels=labels)
    assert result["loss"].item() == loss_of(model, [3, 7, 8, 6, 7], [4, 6, 8])
    shifted = F.pad(labels[:, 1:], (0, 1), value=-100)
    assert ml.loss(model, tokens, labels=shifted)["loss"] == result["loss"]
    with pytest.raises(ml.MixlensError, match="shift them left"):
        ml.loss(random_model(d_vocab=len(WORDS)), tokens, labels=labels)


PROMPTS = [[3, 7, 8], [4, 6, 6], [5, 8, 7]]


def test_sets_of_answers(model):
    logits = model(torch.tensor(PROMPTS))[:, -1].detach()
    answers = [([" a", 7, 7], " c"), (3, [4, 5, 6]), ({1, 2}, range(8, 12))]
    sets = [([6, 7], [8]), ([3], [4, 5, 6]), ([1, 2], [8, 9, 10, 11])]
    rows = list(zip(logits, logits.softmax(dim=1), sets, strict=True))
    means = [(x[right].mean() - x[wrong].mean()).item() for x, _, (right, wrong) in rows]
    masses = [(p[right].sum() - p[wrong].sum()).item() for _, p, (right, wrong) in rows]
    assert baseline(model, PROMPTS, answers=answers) == pytest.approx(means, abs=1e-5)
    assert baseline(model, PROMPTS, "prob_diff", answers=answers) == pytest.approx(masses, abs=1e-5)
    direct = ml.circuits.logit_attribution(model, PROMPTS, answers=answers)
    assert direct["total"].item() == pytest.approx(sum(means) / 3, abs=1e-5)
    assert "don't sum" not in direct["warnings"].item()


@pytest.mark.parametrize("pair", [([1, 2], [3, 4]), [[1, 2], 5], ({1, 2, 3}, {4, 5, 6})])
def test_one_pair_of_sets_serves_all_prompts(model, pair):
    assert baseline(model, PROMPTS, answers=pair) == baseline(model, PROMPTS, answers=[pair] * 3)


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (([1, 2, 3], [4, 5, 6]), "could be two sets"),
        ([[1, 2], [3, 4]], "hold 2 pairs"),
        ([1, 2, 3], "not pairs"),
        ([([], [1])], "empty"),
        ([1.5, 2], "integers or words"),
        ([-1, 2], "outside"),
    ],
)
def test_unclear_answers_are_refused(model, answers, message):
    with pytest.raises(ml.MixlensError, match=message):
        baseline(model, PROMPTS, answers=answers)


def test_command_warns_and_takes_bos(model, cli, tmp_path):
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    torch.manual_seed(0)
    original = transformers.GPT2LMHeadModel(config).eval()
    original.save_pretrained(tmp_path / "model")
    model.tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "prompts.json").write_text('["a b c ", "b c a a"]')
    flags = ["--tokens", tmp_path / "prompts.json", "--ablation", "zero", "--no-bos", "--json"]
    run = cli("knockout", tmp_path / "model", *flags)
    assert "warning: 1 of 2 prompts end in a space" in run.err
    tokens = torch.tensor([[3, 7, 8, 9], [4, 8, 6, 6]])
    expected = original(tokens, labels=tokens).loss.item()
    assert run.json()[0]["baseline"] == pytest.approx(expected, abs=1e-4)
