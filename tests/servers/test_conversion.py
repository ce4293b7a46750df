"""The offline model goes the whole way too, and through the quantiser."""

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.evaluate.evaluation import evaluate_run
from gemma4_ft.export.exporting import export_run
from gemma4_ft.train.job import train_recipe


def test_an_adapter_trained_in_4_bits_is_converted_quantised_and_served(tmp_path, serve_by_card):
    overrides = [f"output={tmp_path / 'run'}", "trainer.max_steps=2", "quantize=4bit", "show_sample=false"]
    run = train_recipe("demo", overrides)
    export = export_run(run, tmp_path / "small", "gguf", gguf_type="q4_k_m").folder
    weights = Checkpoint("tiny").folder / "model.safetensors"
    assert (export / "model.gguf").stat().st_size < weights.stat().st_size / 4
    with serve_by_card(export) as server:
        result = evaluate_run(run, server=server.url, limit=3, max_new_tokens=1).to_json()
    differs = result["models"]["small"]["prompt_differs"]
    assert (differs["count"], differs["of"]) == (0, 6)
