import hashlib
import http.server
import json
import threading

import jax
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from natgrad.pretrained import load_backbone
from tests.tiny_backbones import write_backbone, write_json

COMMIT, UP = "c" * 40, "encoder.layer.0.intermediate.dense.weight"


def write_shards(folder, weights, count):
    """`weights` as `count` shards and their index, in the place of model.safetensors."""
    places = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(weights)}
    for shard in set(places.values()):
        save_file({name: weights[name] for name in weights if places[name] == shard}, folder / shard)
    write_json(folder, "model.safetensors.index.json", {"weight_map": places})
    (folder / "model.safetensors").unlink()


def test_one_file_comes_before_shards_and_only_the_shards_of_the_index_count(tmp_path):
    write_shards(tmp_path, write_backbone(tmp_path, seed=1), 3)
    weights = write_backbone(tmp_path)
    whole = load_backbone(tmp_path).params
    np.testing.assert_array_equal(whole["blocks"][0]["up"]["kernel"], weights[UP].T)
    write_shards(tmp_path, weights, 2)
    jax.tree.map(np.testing.assert_array_equal, load_backbone(tmp_path).params, whole)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ValueError, match="no model-00002-of-00002"):
        load_backbone(tmp_path)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, jax.numpy.float8_e4m3fn])
def test_quantized_weights_are_refused_and_unused_integers_are_not(tmp_path, dtype):
    weights = write_backbone(tmp_path) | {"embeddings.position_ids": np.arange(22)}
    save_file(weights, tmp_path / "model.safetensors")
    assert load_backbone(tmp_path).width == 8
    save_file(weights | {UP: abs(10 * weights[UP]).astype(dtype)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"{UP} is quantized"):
        load_backbone(tmp_path)


def test_old_names_and_half_precision_are_read(tmp_path):
    weights = {name: value.astype(jax.numpy.bfloat16) for name, value in write_backbone(tmp_path).items()}
    old = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
        for k, v in weights.items()
    }
    save_file(old, tmp_path / "model.safetensors")
    expected = weights["embeddings.LayerNorm.weight"].astype(np.float32)
    np.testing.assert_array_equal(load_backbone(tmp_path).params["norm"]["scale"], expected, strict=True)


@pytest.mark.parametrize(("family", "stored"), [("bert", "7dd4eed009259eef"), ("vit", "f031a4c23af9646c")])
def test_the_checksum_is_the_one_that_earlier_runs_stored(tmp_path, family, stored):
    write_backbone(tmp_path, family)
    assert load_backbone(tmp_path).checksum.startswith(stored)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: write_backbone(path, model_type="gpt2"), "model_type is 'gpt2'.*bert.*vit"),
        (lambda path: write_backbone(path, hidden_act="mish"), "activation is 'mish'"),
        (lambda path: write_backbone(path, position_embedding_type="relative_key"), "only 'absolute'"),
        (lambda path: write_backbone(path, is_causal=True), "is_causal"),
        (lambda path: write_backbone(path, quantization_config={"bits": 8}), "quantization_config"),
        (lambda path: write_json(path, "adapter_config.json", {"r": 8}), "peft adapter"),
        (lambda path: write_backbone(path, num_hidden_layers=2), "weights lack encoder.layer.1"),
        (lambda path: write_json(path, "config.json", {"model_type": "bert"}), "lack 'num_attention_heads'"),
        (lambda path: (path / "model.safetensors").write_bytes(b"version"), "model.safetensors is damaged"),
        (lambda path: (path / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda path: (path / "config.json").write_text("{"), "config.json is not JSON"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(tmp_path, damage, message):
    write_backbone(tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=message):
        load_backbone(tmp_path)


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.folder` as lab/tiny. It lists the same files for lab/gated, but hands none out."""

    def do_GET(self):
        folder, (_, _, file) = self.server.folder, self.path.partition(f"/resolve/{COMMIT}/")
        if "lab/cut" in self.path:
            self.close_connection = True
        elif "lab/tiny" not in self.path and "lab/gated" not in self.path:
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in self.path:
            entries = [
                {"type": "file", "path": p.name, "size": p.stat().st_size, "oid": COMMIT}
                for p in folder.iterdir()
            ]
            self.answer(200, json.dumps(entries).encode(), {})
        elif not file:
            files = [{"rfilename": path.name} for path in folder.iterdir()]
            self.answer(200, json.dumps({"id": "lab/tiny", "sha": COMMIT, "siblings": files}).encode(), {})
        elif "lab/gated" in self.path:
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            content = (folder / file).read_bytes()
            self.answer(200, content, {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": COMMIT})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, address = tmp_path / "model", f"http://127.0.0.1:{server.server_port}"
        write_shards(server.folder, write_backbone(server.folder), 2)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def disconnect(server):
    server.shutdown()
    server.server_close()


def test_a_name_fetches_only_the_files_in_use_and_then_needs_no_network(hub, tmp_path):
    (hub.folder / "model-00001-of-00003.safetensors").write_bytes(b"stale")
    write_json(hub.folder, "tokenizer_config.json", {"model_max_length": 5})
    expected = load_backbone(hub.folder).checksum
    assert load_backbone("lab/tiny").checksum == expected
    assert len(list((tmp_path / "cache").rglob("*.safetensors"))) == 2
    disconnect(hub)
    assert load_backbone("lab/tiny").checksum == expected


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lab/gated", "is gated.*hf auth login"),
        ("lab/tinny", "no model of that name.*spelling"),
        ("lab/a/b", "no model of that name.*spelling"),
        ("lab/cut", "download failed.*network"),
        ("./absent", "no such folder"),
    ],
)
def test_a_model_that_cannot_be_fetched_gives_one_line_with_the_cause(hub, name, cause):
    with pytest.raises(OSError, match=rf"\A{name}.*{cause}.*\Z"):
        load_backbone(name)


def test_no_network_gives_one_line_with_the_cause(hub):
    disconnect(hub)
    with pytest.raises(OSError, match=r"\Alab/tiny.*download failed.*network.*\Z"):
        load_backbone("lab/tiny")
