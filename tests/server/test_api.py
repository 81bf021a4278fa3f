"""LibreTranslate's API, as its clients use it."""

import json
import shutil
import tempfile
from urllib.error import HTTPError

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from libretranslatepy import LibreTranslateAPI
from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import run_cli
from tests.server.servers import API_KEY, ENGLISH_TO_GERMAN, run_server, wait_for_condition
from transformer.data.demo import generate_demo_pairs
from transformer.errors import UserError
from transformer.server import limits

SOURCES, TARGETS = map(list, zip(*generate_demo_pairs("test")[:20], strict=True))
ENGLISH, GERMAN = "The dog sees a red ball.", "Der Hund sieht einen roten Ball."
PO_FILE = f'msgid ""\nmsgstr ""\n"Content-Type: text/plain; charset=UTF-8\\n"\n\nmsgid "{ENGLISH}"\nmsgstr ""\n'


def copy_model(demo_run, directory, source_lang, target_lang):
    shutil.copytree(demo_run / "best", directory)
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(
        json.dumps(config | {"source_lang": source_lang, "target_lang": target_lang})
    )
    return directory


@pytest.fixture(scope="module")
def keyed_client(demo_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("keyed")
    (directory / "memory.tsv").write_text("en\tde\tpt-BR\nGood night.\tSchlaf gut.\tBoa noite.\n")
    paths = [demo_run, copy_model(demo_run, directory / "model", "eng", "pt_br")]
    with run_server(paths, API_KEY, memory=str(directory / "memory.tsv")) as client:
        yield client


def test_libretranslatepy(keyed_client):
    api = LibreTranslateAPI(keyed_client.url, API_KEY)
    assert api.translate(ENGLISH, "en", "de") == api.translate(ENGLISH, "auto", "de") == GERMAN
    assert [api.translate("Good night.", "en", target) for target in ("de", "pt-BR")] == ["Schlaf gut.", "Boa noite."]
    assert [api.detect(text)[0]["language"] for text in (ENGLISH, GERMAN, "Eu não sei.")] == ["en", "de", "pt-BR"]
    assert api.languages() == [
        {"code": "en", "name": "English", "targets": ["de", "pt-BR"]},
        {"code": "de", "name": "German", "targets": []},
        {"code": "pt-BR", "name": "Brazilian Portuguese", "targets": []},
    ]
    with pytest.raises(HTTPError, match="403"):
        LibreTranslateAPI(keyed_client.url, "wrong").translate(ENGLISH, "en", "de")


def test_request_shaped_as_mastodons(client):
    link = '<a href="https://example.org/tags/dog?a=1&amp;b=2" rel="tag"><span translate="no">#dog</span></a>'
    response = client.post_translation(
        [f"<p>{ENGLISH}</p><p>{link}</p>", "", ENGLISH], source="auto", format="html", api_key=None
    )
    assert response.json()["translatedText"] == [f"<p>{GERMAN}</p><p>{link}</p>", "", GERMAN]
    assert [detection["language"] for detection in response.json()["detectedLanguage"]] == ["en"] * 3


def test_request_shaped_as_weblates(client):
    assert {"en", "de"} == {language["code"] for language in client.get("/languages").json()}
    assert client.post_translation([ENGLISH], api_key="").json()["translatedText"] == [GERMAN]


def test_result_equals_the_command_lines(client, demo_run):
    lines = [*SOURCES, "", "  The dog sees <b>a red ball</b> at https://example.org/42.", " ".join(SOURCES)]
    expected = [json.loads(line) for line in run_cli("translate", demo_run, "--json", *lines).stdout.splitlines()]
    result = client.post_translation(lines, alignment=True).json()
    for key, command_key in (("translatedText", "text"), ("warnings", "warnings"), ("alignment", "alignment")):
        assert result[key] == [record[command_key] for record in expected]


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from([ENGLISH, "\n", "\r\n", " ", "&=+%", "Größe", "\x85", "שלום"]), max_size=5).map("".join)
)
def test_all_body_types_give_the_result_of_python(client, default_translator, text):
    fields = ENGLISH_TO_GERMAN | {"q": text}
    multipart = {key: (None, value) for key, value in fields.items()}
    for body in ({"json": fields}, {"data": fields}, {"files": multipart}, {"params": fields}):
        assert [client.post("/translate", **body).json()["translatedText"]] == default_translator.translate([text])


def test_form_with_unescaped_utf8(client):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    response = client.post("/translate", content="source=de&target=de&q=Größe".encode(), headers=headers)
    assert response.json()["translatedText"] == "Größe"
    for encoded in (b"Gr%F6%DFe", "Größe".encode("latin-1")):
        assert "UTF-8" in client.post("/translate", content=b"q=" + encoded, headers=headers).json()["error"]


def test_alternatives_and_alignment_of_several_lines(client):
    result = client.post_translation(f"{ENGLISH}\n\n{ENGLISH}", alternatives=3, alignment=True).json()
    assert result["translatedText"] == f"{GERMAN}\n\n{GERMAN}"
    assert len({result["translatedText"], *result["alternatives"]}) == 4
    assert all(alternative.count("\n") == 2 for alternative in result["alternatives"])
    first_line = client.post_translation(ENGLISH, alignment=True).json()["alignment"]
    assert [1, 1] in first_line and result["alignment"] == first_line + [[i + 6, j + 6] for i, j in first_line]


def test_auto_returns_text_in_the_target_language_unchanged(client):
    result = client.post_translation(GERMAN, source="auto").json()
    assert (result["translatedText"], result["detectedLanguage"]["language"]) == (GERMAN, "de")
    assert client.post_translation("42", source="auto").json()["detectedLanguage"]["language"] == "en"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"q": None}, "q:"),
        ({"q": ["a", 1]}, "q:"),
        ({"q": ["a"] * 1001}, "1000"),
        ({"q": ["a" * 60_000] * 2}, "100,000"),
        ({"target": "fr"}, "fr is not supported. The languages are en, de"),
        ({"source": "de", "target": "en"}, "The directions are en to de"),
        ({"format": "pdf"}, "format:"),
        ({"alternatives": 11}, "alternatives:"),
        ({"glossary": {"dog": "Köter"}}, "--glossary"),
        ({"q": "<b>" * 300, "format": "html"}, "nesting"),
    ],
)
def test_invalid_request_gets_400_with_its_cause(client, fields, message):
    response = client.post_translation(**{"q": ENGLISH} | fields)
    assert response.status_code == 400 and message in response.json()["error"]


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff", b'{"q": "\\ud800"}', b"[" * 100_000])
def test_malformed_json_gets_400(client, body):
    response = client.post("/translate", content=body, headers={"Content-Type": "application/json"})
    assert response.status_code == 400 and response.json()["error"]


def test_oversized_body_gets_413_with_or_without_a_length(client):
    for content in (b" " * (limits.MAX_BODY_BYTES + 1), iter([b" " * 700_000] * 3)):
        response = client.post("/translate", content=content)
        assert response.status_code == 413 and "2,000,000" in response.json()["error"]


@pytest.mark.parametrize("source", ["en", "auto"])
@pytest.mark.parametrize(("suffix", "content"), [(".txt", f"{ENGLISH}\n"), (".po", PO_FILE), (".MD", f"# {ENGLISH}\n")])
def test_file_equals_the_command_lines_and_is_served_once(
    client, demo_run, tmp_path, monkeypatch, suffix, content, source
):
    (tmp_path / f"in{suffix}").write_text(content)
    expected = run_cli("translate", demo_run, "--input", tmp_path / f"in{suffix}").stdout
    (tmp_path / "uploads").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "uploads"))
    url = client.post_file(f"../a/Grüße; x{suffix}", content, source=source).json()["translatedFileUrl"]
    assert not list((tmp_path / "uploads").iterdir())
    response = client.get(url)
    assert GERMAN in expected and response.text == expected
    assert response.headers["Content-Disposition"] == f"attachment; filename*=utf-8''Gr%C3%BC%C3%9Fe%3B%20x.de{suffix}"
    assert client.get(url).status_code == 404


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", b"%PDF", "suffixes"),
        ("a.txt.gz", b"", "suffixes"),
        ("a.json", b"{", "a.json, line 1"),
        ("a.txt", b"\xff", "a.txt"),
    ],
)
def test_invalid_file_gets_400_without_a_server_path(client, name, content, message):
    response = client.post_file(name, content)
    assert response.status_code == 400 and message in response.json()["error"]
    assert tempfile.gettempdir() not in response.text


@pytest.mark.parametrize("name", ["a.txt", "a.md"])
def test_file_warnings_have_line_numbers(client, name):
    text = "The dog sees 1234 red balls."
    expected = [f"line 3: {warning}" for warning in client.post_translation(text).json()["warnings"]]
    result = client.post_file(name, f"{ENGLISH}\n\n{text}\n").json()
    assert result["warnings"] == expected != [] and client.get(result["translatedFileUrl"]).is_success


def test_waiting_downloads_are_limited_and_expire(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DOWNLOAD_COUNT", 1)
    url = client.post_file("a.txt", ENGLISH).json()["translatedFileUrl"]
    assert client.post_file("a.txt", ENGLISH).status_code == 429
    client.get(url)
    monkeypatch.setattr(limits, "DOWNLOAD_SECONDS", 0)
    url = client.post_file("a.txt", ENGLISH).json()["translatedFileUrl"]
    assert client.get(url).status_code == 404


def test_key_is_required_for_all_but_the_descriptions(keyed_client):
    client = keyed_client
    for key in ("", "wrong"):
        responses = [client.post_translation("a", api_key=key), client.post_file("a.txt", "a", api_key=key)]
        responses += [client.post("/detect", json={"q": "a", "api_key": key}), client.get("/metrics")]
        assert [response.status_code for response in responses] == [403] * 4
    assert client.get("/metrics", headers={"Authorization": f"Bearer {API_KEY}".encode()}).status_code == 200
    assert [client.get(path).status_code for path in ("/", "/health", "/languages", "/docs")] == [200] * 4


def test_other_web_pages_can_read_only_a_server_with_a_key(client, keyed_client):
    headers = {"Origin": "https://example.org"}
    assert "access-control-allow-origin" not in client.get("/languages", headers=headers).headers
    assert keyed_client.get("/languages", headers=headers).headers["access-control-allow-origin"] == "*"
    hosts = {"example.org": 403, "127.0.0.1.example.org": 403, "localhost:5000": 200, "[::1]:5000": 200}
    assert {host: client.get("/languages", headers={"Host": host}).status_code for host in hosts} == hosts
    assert keyed_client.get("/languages", headers={"Host": "example.org"}).status_code == 200


def test_internal_error_logs_no_text_and_the_server_continues(client, monkeypatch, warning_messages):
    def raise_error(sources, options):
        raise ValueError(ENGLISH)

    with monkeypatch.context() as patch:
        patch.setattr(client.registry.translators["en", "de"].backend.backend, "search_batch", raise_error)
        response = client.post_translation(ENGLISH)
    assert (response.status_code, response.json()) == (500, {"error": "Internal error: ValueError."})
    [message] = warning_messages
    assert "raise_error" in message and "dog" not in message
    assert client.post_translation(ENGLISH).json()["translatedText"] == GERMAN


def test_metrics_count_routes_and_not_paths(client):
    count = client.get_metric("transformer_requests_total", route="/translate", status="200")
    client.post_translation(ENGLISH), client.get("/secret"), client.get("/download_file/secret")
    wait_for_condition(
        lambda: client.get_metric("transformer_requests_total", route="/translate", status="200") > count
    )
    text = client.get("/metrics").text
    assert "transformer_batch_sentences" in {family.name for family in text_string_to_metric_families(text)}
    assert "secret" not in text


def test_two_models_for_one_direction_are_refused(demo_run):
    with pytest.raises(UserError, match="Two models translate en to de"), run_server([demo_run] * 2):
        pass


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_schemathesis_finds_no_server_error(client, mode):
    schema = schemathesis.openapi.from_dict(client.get("/openapi.json").json())
    statuses = set()
    for operation in (schema[path]["POST"] for path in ("/translate", "/detect", "/translate_file")):

        @settings(max_examples=25)
        @given(operation.as_strategy(mode), st.booleans())
        def check_case(case, uses_loaded_languages):
            if uses_loaded_languages and isinstance(case.body, dict):
                case.body = case.body | ENGLISH_TO_GERMAN
            statuses.add(case.call(base_url=client.url).status_code)

        check_case()
    assert max(statuses) < 500 and {"positive": 200, "negative": 400}[mode.value] in statuses
