import json
import re
from xml.etree import ElementTree

import pytest
import torch

from tests.helpers import run_cli
from transformer import scaled_dot_product_attention
from transformer.storage import load_model

INJECTION_TEXT = "A dog </script><b>$\\frac$ 東 ATTENTION_DATA"


def test_attention_maps_match_scaled_dot_product_attention(translator, demo_run):
    maps = translator.attention("The dog sees a red ball.")
    assert "".join(maps["cross"].queries).replace("-", "") == "DerHundsiehteinenrotenBall.⟨end⟩"
    for attention_map in maps.values():
        weights = attention_map.weights
        assert weights.shape == (2, 2, len(attention_map.queries), len(attention_map.keys))
        torch.testing.assert_close(weights.sum(-1), torch.ones(weights.shape[:-1]))
    assert not maps["decoder"].weights.triu(1).any()

    network, tokenizer = load_model(demo_run).network, translator.tokenizer
    x = network.embed(torch.tensor([*tokenizer.encode("The dog sees a red ball."), tokenizer.eos_id]))
    attention = network.encoder.layers[0].self_attention
    q, k = (attention.split_heads(projection(x)).transpose(0, 1) for projection in (attention.w_q, attention.w_k))
    torch.testing.assert_close(maps["encoder"].weights[0], scaled_dot_product_attention(q, k, k)[1])


def test_html_escapes_the_sentence_and_loads_no_external_resources(demo_run, tmp_path):
    assert run_cli("attention", demo_run, INJECTION_TEXT, "--output", tmp_path / "a.html").exit_code == 0
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    keys = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])[0]["keys"]
    assert re.sub("[-·]", "", "".join(keys[:-1])) == INJECTION_TEXT.replace(" ", "")
    assert page.count("</script>") == 2 and not re.search(r"innerHTML|src=|href=", page)


def test_plots_render_token_labels_as_literal_text(demo_run, tmp_path):
    for name in ("a.svg", "a.png"):
        result = run_cli("attention", demo_run, INJECTION_TEXT, "--output", tmp_path / name, "--layer", 2, "--head", 1)
        assert result.exit_code == 0
    texts = {node.text for node in ElementTree.parse(tmp_path / "a.svg").iterfind(".//{*}text")}
    assert {"A", "東", "$", "<", "layer 2, head 1"} <= texts and "layer 1, head 1" not in texts
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("Hi.", ["a.doc"], "must end in"),
        ("Hi.", ["a.png", "--layer", 9], "--layer 9 is out of range"),
        ("dog " * 200, ["a.png"], "128"),
    ],
)
def test_invalid_arguments_are_reported(demo_run, tmp_path, monkeypatch, text, options, message):
    monkeypatch.chdir(tmp_path)
    assert message in run_cli("attention", demo_run, text, "--output", *options).stderr
