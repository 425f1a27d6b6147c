"""`mxcast.torch.linear` and packed models on the GPU."""

import pytest
import torch
import transformers as tf

import mxcast
import mxcast.torch
from support import models
from support.gradients import WEIGHTS, check_with_gradients, operands


def load(folder, dtype=None):
    model = mxcast.torch.load_model(folder, device="cuda", dtype=dtype)
    assert mxcast.last_dispatch().backend == "cuda"
    return model


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return models.chat_model(tmp_path_factory.mktemp("smol"))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return models.convert(models.generated("qwen3_moe"), tmp_path_factory.mktemp("moe"))


@pytest.mark.parametrize("weight", WEIGHTS, ids=str)
def test_the_operator_and_its_gradients(weight):
    check_with_gradients(mxcast.torch.linear, *operands(*weight, torch.bfloat16, "cuda"))


@pytest.mark.parametrize("weight", [WEIGHTS[0], WEIGHTS[4]], ids=str)
def test_the_operator_under_inductor(weight):
    linear = torch.compile(mxcast.torch.linear, fullgraph=True)
    check_with_gradients(linear, *operands(*weight, torch.bfloat16, "cuda"))


def test_the_chat_model_gives_the_logits_of_its_twin(smol):
    ids = tf.AutoTokenizer.from_pretrained(smol)(models.QUESTION, return_tensors="pt").input_ids
    models.assert_computes_as(load(smol), models.twin(smol), ids)


def test_the_chat_example_answers(smol, capsys):
    models.chat(smol, models.QUESTION, "--max-tokens", 10)
    answer, notes = capsys.readouterr()
    assert "Paris" in answer and "on cuda" in notes


@pytest.mark.parametrize("format", models.FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_experts_give_the_logits_of_their_twin(format, dtype, tmp_path):
    folder = models.convert(models.generated("qwen3_moe"), tmp_path, "--format", format)
    models.assert_computes_as(load(folder, dtype), models.twin(folder))


def test_a_model_moves_between_devices(moe):
    model = mxcast.torch.load_model(moe)
    on_cpu = models.logits(model)
    assert torch.equal(models.logits(model.to("cuda")), models.logits(load(moe)))
    assert model.generate(models.IDS.cuda(), min_new_tokens=3, max_new_tokens=3).shape == (2, 27)
    assert torch.equal(models.logits(model.cpu()), on_cpu)


def test_packing_on_the_gpu_gives_the_bytes_of_the_cpu():
    on_cpu, on_gpu = models.generated("qwen3_moe"), models.generated("qwen3_moe").cuda()
    for model in (on_cpu, on_gpu):
        mxcast.torch.quantize_linears(model, "nvfp4")
    torch.testing.assert_close(on_gpu.cpu().state_dict(), on_cpu.state_dict(), rtol=0, atol=0)


@torch.no_grad()
def test_a_cuda_graph_holds_a_step_and_follows_the_routing(moe):
    model = load(moe)
    tokens = models.IDS[:, :1].cuda()
    mask = torch.ones(2, 1, 1, 1, dtype=torch.bool, device="cuda")

    def step():
        return model(tokens, attention_mask=mask, use_cache=False).logits

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(4):
        tokens += 7
        graph.replay()
        assert models.error(replayed.float(), step().float()) < 1e-2


def test_lora_lowers_the_loss(moe):
    losses = models.lora_losses(load(moe))
    assert losses[-1] < losses[0] - 0.5


def test_no_weight_is_widened_while_loading_or_generating(moe, tmp_path):
    def run(folder):
        load(folder).generate(models.IDS.cuda(), max_new_tokens=2)

    folder = models.convert(models.large(), tmp_path)
    run(moe)  # cuBLAS takes its workspace.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run(folder)
    packed, one_widened = (folder / "model.safetensors").stat().st_size, 2 * models.LARGE_WEIGHT
    assert packed / 2 < torch.cuda.max_memory_allocated() - before < packed + 0.75 * one_widened
