from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from agentspec.adapters.backends.local.vocabulary import Vocabulary


def test_a_plain_prompt_begins_with_the_opening_token_once():
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>"])
    assert Vocabulary("m", tokenizer).encode_document("aa") == [0, 0]

    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    vocabulary = Vocabulary("m", tokenizer)
    assert [vocabulary.encode_document(text) for text in ("", "aa", "<s>aa")] == [[1], [1, 0, 0], [1, 0, 0]]
