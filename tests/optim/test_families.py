"""`muon_param_groups` on each family of transformers' causal language models, against what it computes."""

from itertools import accumulate, pairwise

import pytest

from hyper_parallel.optim import Muon, muon_param_groups
from tests.optim.families import tiny_model, uses_of

pytestmark = [pytest.mark.slow, pytest.mark.every_family]

transformers = pytest.importorskip("transformers")
FAMILIES = list(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# These take no plain tokens, or have sizes that `tiny_model` cannot shrink.
NOT_BUILT = ("blt", "cohere_compass", "dots3", "gemma3n", "gemma4", "kolibri1_1", "musicgen", "qwen4_exp")
WITHOUT_HEADS = {"falcon_mamba", "mamba", "mamba2", "xlnet", "xlstm", "rwkv"}


def views_of(model, **options):
    groups = [group for group in muon_param_groups(model, **options) if group["use_muon"]]
    return {n: (p, g["view"]) for g in groups for n, p in zip(g["param_names"], g["params"], strict=True)}


@pytest.mark.parametrize("family", FAMILIES)
def test_views_are_what_the_model_computes(family):
    try:
        model = tiny_model(family)
        uses = uses_of(model)
    except Exception as error:
        assert family.startswith(NOT_BUILT), error
        pytest.skip(f"no tiny {family}")
    whole = views_of(model)
    assert len(whole.keys() & uses.summed.keys()) >= 8
    for name, (param, view) in whole.items():
        assert name not in uses.depthwise
        # Square matrices of several dims, and DBRX's experts, are read alike either way round.
        if name in uses.summed and not view.convolution and not name.endswith("experts.mlp.w2"):
            assert uses.summed[name] == {param.dim() - 1 - view.transposed}, name
        parts = [range(*bounds) for bounds in pairwise(accumulate(view.split, initial=0))]
        for taken in uses.taken.get(name, ()) if parts else ():
            assert any(set(taken) <= set(part) for part in parts), name
    Muon(muon_param_groups(model))

    if family in WITHOUT_HEADS:
        with pytest.raises(ValueError, match="per_head finds no"):
            muon_param_groups(model, per_head=True)
        return
    cut = {name: view for name, (_, view) in views_of(model, per_head=True).items() if view != whole[name][1]}
    assert cut and not any("o_proj" in name or "mlp" in name for name in cut)
    for name, view in cut.items():
        sizes, seen = set(view.split), uses.grouped_by[name]
        # A head's query may lie beside its gate, or beside its key and value.
        assert not seen or sizes <= seen or {2 * min(sizes), 3 * min(sizes)} & seen, name
    for name in whole.keys() - cut.keys():
        assert not name.endswith(("q_proj.weight", "query.weight", "q_b_proj.weight")), name
