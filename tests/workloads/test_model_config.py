"""A Hugging Face config.json, as transformers writes it and as people save it."""

import json
from pathlib import Path

import pytest

from nimble_moe import NimbleError, Topology
from nimble_moe.bench.sources import open_source
from nimble_moe.workloads.models import MODELS

QWEN = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "top_k": 20,  # for sampling, not for routing
}
TEXT = json.dumps(QWEN, indent=2)
GROUPED = QWEN | {"n_group": 8, "topk_group": 4}


def shape(path, **given):
    return tuple(open_source(str(path), given).model[1:])


def saved(folder, contents):
    text = contents if isinstance(contents, str) else json.dumps(contents)
    (folder / "it.json").write_text(text, "utf-8")
    return folder / "it.json"


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("mixtral", MODELS["mixtral-8x7b"][1:]),
        ("qwen3_moe", MODELS["qwen3-30b"][1:]),
        ("deepseek_v3", MODELS["deepseek-v3"][1:]),
        ("qwen2_moe", (2048, 60, 4, (1, 1))),
        ("glm4_moe", (4096, 128, 8, (1, 1))),
        ("granitemoe", (4096, 8, 2, (1, 1))),
        ("olmoe", (2048, 64, 8, (1, 1))),
        ("gpt_oss", (2880, 128, 4, (1, 1))),
        ("ernie4_5_moe", (2560, 64, 6, (1, 1))),
        ("muse_spark", (4096, 256, 8, (1, 1))),  # its tokens are halved before the dispatch
        ("llama4", (5120, 16, 1, (1, 1))),  # under text_config, beside a vision_config
    ],
)
def test_the_folder_that_transformers_saves(model_type, expected, tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    assert shape(tmp_path) == shape(tmp_path / "config.json") == expected


@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace("\n", "\r\n"),
        f"Qwen3MoeConfig {TEXT}\n",
        f"The config:\n```json\n{TEXT}\n```\n",
        "// mine\n" + TEXT.replace("20\n", "20, // sampling\n"),
        TEXT.replace("2048", '"2048"').replace("128", "128.0"),
        TEXT.replace("20\n", "Infinity\n"),
        TEXT.replace(": 8", ": [8, 8, 8]"),
        json.dumps({"hidden_size": 1152, "thinker_config": {"text_config": QWEN}}),
        json.dumps(GROUPED | {"topk_method": "greedy"}),
        json.dumps(QWEN | {"hidden_size": 4096, "moe_latent_size": 2048}),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(text, encoding, tmp_path):
    (tmp_path / "config (1).txt").write_bytes(text.encode(encoding))
    assert shape(tmp_path / "config (1).txt") == (2048, 128, 8, (1, 1))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"model_type": "llama", "hidden_size": 4096}, "a dense model"),
        (QWEN | {"num_experts": 0}, "a dense model"),
        (QWEN | {"enable_moe_block": False}, "a dense model"),
        ({"train_batch_size": 8, "nimble": True}, "a DeepSpeed config"),
        (Topology.load("h100").to_dict(), "a topology file. Give it after --topology"),
        ({"version": 1, "times_are": "simulated"}, "saved results"),
        ({"bos_token_id": 1}, "not a model's config.*'bos_token_id'"),
        ("<!DOCTYPE html>\n<html>", "its download failed"),
        ("Access to model a/b is restricted.", "hf auth login"),
        (TEXT[:-20], "not valid JSON"),
        (TEXT.replace("top_k", "num_experts"), "'num_experts' appears twice"),
        (QWEN | {"n_routed_experts": 64}, "contradict each other.*--experts"),
        (QWEN | {"hidden_size": None}, "no hidden size.*--hidden"),
        ({"model_type": "x_moe", "hidden_size": 8}, "no number of experts.*--experts"),
        (QWEN | {"num_experts_per_tok": [1, 2]}, r"num_experts_per_tok is \[1, 2\].*--top-k"),
        (QWEN | {"num_experts": -8}, "num_experts is -8"),
        (QWEN | {"hidden_size": True}, "hidden_size is True"),
        (QWEN | {"zero_expert_num": 64}, "zero-computation experts"),
        (GROUPED | {"num_experts_per_tok": 65}, "only 64 experts to choose from"),
        (GROUPED | {"n_group": 7}, "4 of 7 equal groups"),
    ],
    ids=range(20),
)
def test_other_files_get_a_message_that_names_the_cause(contents, message, tmp_path):
    with pytest.raises(NimbleError, match=f"it.json.*{message}"):
        shape(saved(tmp_path, contents))


def test_options_replace_a_configs_numbers_and_supply_missing_ones(tmp_path):
    assert shape(saved(tmp_path, GROUPED), hidden=64, top_k=2) == (64, 128, 2, (4, 8))
    dense = saved(tmp_path, {"model_type": "llama", "hidden_size": 4096})
    assert shape(dense, experts=16, top_k=2) == (4096, 16, 2, (1, 1))


def test_a_traffic_table_in_a_jobs_log_is_not_taken_for_a_config(tmp_path):
    assert open_source(str(saved(tmp_path, "{'loss': 2.5}\n0,1\n1,0\n")), {}).contents


def test_folders(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(NimbleError, match=r"a model's folder, but has no config\.json"):
        shape(tmp_path)
    for revision in "ab":
        (folder := tmp_path / "snapshots" / revision).mkdir(parents=True)
        (folder / "config.json").write_text(TEXT)
    with pytest.raises(NimbleError, match="2 revisions"):
        shape(tmp_path)
    (folder / "config.json").unlink()
    assert shape(tmp_path) == (2048, 128, 8, (1, 1))
    (tmp_path / "0.nimble").touch()  # a job may record into the folder of its checkpoints
    assert open_source(str(tmp_path), {}).is_recording


def test_a_name_on_the_hub_is_not_downloaded():
    assert not Path("Qwen").exists()
    with pytest.raises(NimbleError, match=r"hf download Qwen/Qwen1\.5-MoE config\.json"):
        shape("Qwen/Qwen1.5-MoE")


@pytest.mark.parametrize(
    ("keys", "width"),
    [
        ({"intermediate_size": 6144, "moe_intermediate_size": 768}, 768),
        ({"intermediate_size": "512"}, 512),
        ({"intermediate_size": 6144, "moe_intermediate_size": [1536, 512]}, 0),
        ({}, 0),
    ],
)
def test_an_experts_width_is_read_if_the_config_has_one(keys, width, tmp_path):
    assert open_source(str(saved(tmp_path, QWEN | keys)), {}).expert_width == width
