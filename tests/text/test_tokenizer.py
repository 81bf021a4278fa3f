from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.helpers import get_demo_tokenizer
from transformer import UserError
from transformer.text.tokenizer import JointTokenizer


@settings(max_examples=400)
@given(st.text() | st.text("a \u2581\n\u00a0<s>"))
@example("Zoë 😀 東")
@example("10² m², ½, …")
@example("<s> </s> <pad> <unk> <0x41>")
@example("  two  spaces ")
def test_encode_decode_round_trips_without_special_tokens(text):
    tokenizer = get_demo_tokenizer()
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.encode_batch([text]) == [ids]
    assert not {tokenizer.pad_id, tokenizer.unk_id, tokenizer.bos_id, tokenizer.eos_id} & set(ids)


def test_special_token_strings_in_training_data_encode_as_regular_tokens():
    tokenizer = JointTokenizer.train([("<s> a </s>", "<pad> <unk>")] * 50, 300)
    assert min(tokenizer.encode("<s></s><pad><unk>")) > tokenizer.eos_id


def test_vocab_size_below_character_count_raises_user_error():
    with pytest.raises(UserError, match=r"Raise data\.vocab_size"):
        JointTokenizer.train([("a", chr(0x4E00 + i) * 3) for i in range(500)], 300)


@cache
def get_tagged_tokenizer():
    return JointTokenizer.train([("a >>de<< b", "c d")] * 50, 300, [">>de<<", ">>pt-BR<<"])


@given(st.sampled_from([">>de<<", ">>pt-BR<<"]), st.lists(st.sampled_from([*"ab <>\u2581東", ">>de<<"])).map("".join))
def test_only_the_first_tag_of_a_source_is_a_token(tag, text):
    tokenizer = get_tagged_tokenizer()
    tag_id, *ids = tokenizer.encode(tag + text)
    assert tokenizer.get_piece(tag_id) == tag and tokenizer.decode(ids) == text
    assert tokenizer.encode_batch([tag + text]) == [[tag_id, *ids]]
    assert tokenizer.decode(tokenizer.encode_batch([tag + text], target=True)[0]) == tag + text
