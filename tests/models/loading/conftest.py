import re

import pytest
import torch

import mixlens as ml


@pytest.fixture(scope="session")
def printed_config():
    """Opens a checkpoint that must be refused, and gives the config that the error prints."""

    def refused(path, config=None, match=None):
        with pytest.raises(ml.MixlensError, match=match) as caught:
            ml.load_checkpoint(path, config)
        return re.search(r"config='(\{.*\})'", str(caught.value))[1]

    return refused


@pytest.fixture(scope="session")
def write_hugging_face():
    """Saves a tiny model of a family, in which every parameter matters, and returns it."""

    def write(folder, family="gpt2", seed=0, dtype=torch.float32, **fields):
        import transformers

        sizes = {"vocab_size": 13, "hidden_size": 16, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "max_position_embeddings": 20}
        sizes |= {"bos_token_id": 0, "eos_token_id": 0}
        config = transformers.AutoConfig.for_model(family, **sizes | fields)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
            torch.manual_seed(seed)
            for parameter in model.parameters():
                parameter.normal_(0, 0.4)
        model.save_pretrained(folder)
        return model

    return write


@pytest.fixture(scope="session")
def write_tokenizer():
    """Saves a tokenizer of these words, after the start token 0."""

    def write(folder, words="ab", template="$A"):
        import tokenizers
        import transformers

        vocabulary = {word: index for index, word in enumerate(["<s>", *words])}
        inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<s>"))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            template, special_tokens=[("<s>", 0)]
        )
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=inner, bos_token="<s>", eos_token="<s>"
        ).save_pretrained(folder)

    return write
