"""Every claim of `convert`'s table about weight-only checkpoints, tried on the loader itself."""

import re
from importlib.metadata import version

import pytest
from judge import families
from judge.command import mxcast
from judge.table import TABLE
from judge.verdict import LOADERS, KnownFault, Rejected, judge

# Sorted by model, so that each loader reads a source once.
CLAIMS = sorted(
    (
        (model_type, entry["experts"], entry["layout"], format, entry["loader"], index)
        for index, entry in enumerate(TABLE)
        if not entry.get("activations")
        for model_type in entry["model_types"]
        for format in entry["formats"]
    ),
)


def case(model_type, experts, layout, format, loader, index):
    entry, marks = TABLE[index], []
    if "fault" in entry:
        marks = pytest.mark.xfail(reason=f"{loader} {entry['fault']}", raises=KnownFault)
    name = f"{model_type}{'+experts' * experts}-{layout}-{format}-{loader.split()[0]}"
    return pytest.param(model_type, format, entry, marks=marks, id=name)


@pytest.mark.parametrize(("model_type", "format", "entry"), [case(*claim) for claim in CLAIMS])
def test_the_loader_gets_the_sources_weights(model_type, format, entry, source, tmp_path):
    model, checkpoint = source(model_type, entry["experts"]), tmp_path / "checkpoint"
    layout = ["--layout", "modelopt"] if entry["layout"] == "modelopt" else []
    summary = mxcast("convert", model, checkpoint, "--format", format, *layout)
    assert summary["layout"] == entry["layout"]
    (advice,) = (own for own in summary["loaders"] if own["loader"] == entry["loader"])
    assert advice["status"] == ("fails" if "fault" in entry else "loads")
    mxcast("check", checkpoint, "--against", model)
    try:
        assert judge(entry["loader"], model, checkpoint, format), "nothing was quantized"
    except Rejected as rejection:
        if "fault" not in entry or not re.search(entry["symptom"], str(rejection)):
            raise
        if entry.get("dequantize"):  # The advice offers this way round the fault.
            assert judge(entry["loader"], model, checkpoint, format, dequantize=True)
        raise KnownFault(rejection) from None


def test_nvfp4_is_tried_on_every_family():
    tried = {
        (model_type, experts) for model_type, experts, _, format, *_ in CLAIMS if format == "nvfp4"
    }
    dense = {(model_type, False) for model_type in families.DENSE}
    assert tried == dense | {(model_type, True) for model_type in families.WITH_EXPERTS}


def test_no_claim_is_made_twice():
    assert len({claim[:-1] for claim in CLAIMS}) == len(CLAIMS)


@pytest.mark.parametrize("loader", LOADERS)
def test_the_table_names_the_installed_version(loader):
    name, release = loader.split()
    assert version(name).startswith(f"{release}.")
