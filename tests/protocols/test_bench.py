"""`marula bench` against real servers, and its arithmetic."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from marula.bench.figures import Sample, percentile, summarize
from marula.bench.load import send_load
from marula.cli import main
from tests.servers import free_port

SMALL = ("--clients", "1,3", "--requests", "4", "--words", "5")


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.setenv("MARULA_API_KEY", "sesame")

    def run(url, *arguments):
        with pytest.raises(SystemExit) as stop:
            main(["bench", "--url", url, *map(str, arguments)])
        return (stop.value.code, *capsys.readouterr())

    return run


def test_figures_from_known_timings():
    figures = summarize(
        [
            Sample(10, 12, [10.5, 11, 12], tokens=6),
            Sample(11, 14, [13, 14], tokens=2),
            Sample(12, 12.1, [12.05], tokens=9, error="HTTP 429"),
        ]
    )
    expected = {"errors": 1, "seconds": 4, "requests_per_s": 0.5, "tokens_per_s": 2, "ttft_p50_ms": 500}
    expected |= {"ttft_p99_ms": 2000, "gap_p50_ms": 1000, "latency_p50_ms": 2000, "latency_p90_ms": 3000}
    assert {name: figures[name] for name in expected} == expected


@given(st.lists(st.floats(0, 100), min_size=1), st.sampled_from([50, 90, 99]))
def test_percentiles_are_numpys(values, rank):
    assert percentile(values, rank) == np.percentile(values, rank, method="inverted_cdf")


@pytest.mark.parametrize("way", [(), ("--openai", "base"), ("--parameters", '{"stream": false}')])
def test_tokens_are_counted_as_the_server_counts_them(bench, text_server, way):
    before = text_server.metric("marula_completion_tokens_total")
    code, out, _ = bench(text_server.url, *SMALL, "--max-tokens", 7, "--adapter", "one", "--json", *way)
    levels = json.loads(out)["levels"]
    assert (code, [level["clients"] for level in levels]) == (0, [1, 3])
    for level in levels:
        assert level["tokens_per_s"] * level["seconds"] == pytest.approx(28)
        assert ("ttft_p50_ms" in level) == ("--parameters" not in way)
    assert text_server.metric("marula_completion_tokens_total") - before == 7 + 2 * 28


def test_the_table_and_the_plot_fit_the_task(bench, text_server, classifier_server, image_server, tmp_path):
    code, out, _ = bench(text_server.url, *SMALL, "--plot", tmp_path / "text.png")
    assert code == 0 and "tokens/s" in out and "first token" in out and "…" not in out
    code, out, _ = bench(classifier_server.url, *SMALL, "--plot", tmp_path / "labels.png")
    assert code == 0 and "requests/s" in out and "token" not in out
    assert Image.open(tmp_path / "text.png").width > Image.open(tmp_path / "labels.png").width
    code, out, _ = bench(image_server.url, *SMALL, "--parameters", '{"steps": 1}', "--json")
    assert (code, json.loads(out)["task"]) == (0, "text-to-image")


def test_prompt_files_from_windows(bench, text_server, tmp_path):
    def tokens_read(content):
        (tmp_path / "mes invités.txt").write_bytes(content.encode())
        before = text_server.metric("marula_prompt_tokens_total")
        flags = ("--clients", 2, "--max-tokens", 1, "--prompts", tmp_path / "mes invités.txt")
        assert bench(text_server.url, *flags)[0] == 0
        return text_server.metric("marula_prompt_tokens_total") - before

    assert tokens_read("\ufeffCafé noir\r\n\r\nRipe fruit \r\n") == tokens_read("Café noir\nRipe fruit") > 0


def test_failed_requests_are_counted_and_explained(bench, text_server):
    code, out, err = bench(text_server.url, *SMALL, "--adapter", "one", "--adapter", "absent", "--json")
    assert (code, [level["errors"] for level in json.loads(out)["levels"]]) == (1, [2, 2])
    assert "4 requests failed" in err and "absent" in err
    (sample,) = send_load(f"http://127.0.0.1:{free_port()}/predict", [{}], clients=2)
    assert "Connect" in sample.error


def test_mistakes_get_one_line(bench, text_server, tmp_path, monkeypatch):
    (tmp_path / "old.png").write_bytes(b"\xff\xfe")
    for flags, remedy in [
        (("--clients", "0,x"), "such as 1,4,16"),
        (("--parameters", "[1]"), "JSON object"),
        (("--plot", tmp_path / "old.png"), "--force"),
        (("--plot", tmp_path / "plot.txt"), "load.png"),
        (("--plot", tmp_path / "absent/plot.png"), "cannot write"),
        (("--prompts", tmp_path / "old.png"), "UTF-8"),
        (("--prompts", tmp_path / "absent.txt"), "cannot read"),
        (("--words", 900), "512"),
        (("--url", f"127.0.0.1:{free_port()}"), "marula serve"),
    ]:
        code, out, err = bench(text_server.url, *flags)
        assert code and not out and remedy in err and err.count("\n") == 1, flags
    monkeypatch.delenv("MARULA_API_KEY")
    assert "MARULA_API_KEY" in bench(text_server.url)[2]


def test_the_benchmark_script_times_marula_beside_a_peer(tiny_llama, tmp_path):
    script = Path(__file__).parents[2] / "scripts/bench/text.py"
    flags = ["64-clients=4", "--model", tiny_llama, "--only", "generate", "--add", "marula-embedded"]
    subprocess.run(
        [sys.executable, script, *flags, "--rounds", "1", "--json", tmp_path / "r.json"], check=True
    )
    results = json.loads((tmp_path / "r.json").read_text())["64-clients"]["results"]
    assert list(results) == ["generate", "marula-embedded"]
    for figures in results.values():
        assert figures["tokens_per_s"] * figures["seconds"] == pytest.approx(64)
        assert min(figures["ttft_p50_ms"], figures["start_s"], figures["peak_mb"]) > 0
