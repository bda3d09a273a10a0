import pytest

from rollserve_engine.metadata.roles import Role, layer_of, role_of


@pytest.mark.parametrize(
    ("name", "role", "layer"),
    [
        ("embed_out.weight", Role.HEAD, None),
        ("model.layers.12.self_attn.v_proj.weight", Role.VALUE, 12),
        ("transformer.h.3.attn.c_proj.weight", Role.ATTENTION_OUTPUT, 3),
        ("transformer.h.3.mlp.c_proj.weight", Role.MLP_DOWN, 3),
        ("model.layers.0.mlp.gate_proj.weight", Role.MLP_UP, 0),
        ("model.layers.0.mlp.gate.weight", Role.ROUTER, 0),
        ("model.layers.1.block_sparse_moe.experts.7.w2.weight", Role.EXPERT_DOWN, 1),
        ("model.layers.1.mlp.experts.gate_up_proj", Role.EXPERT_UP, 1),
        ("backbone.layers.2.mixer.in_proj.weight", Role.OTHER, 2),
    ],
)
def test_a_name_gives_a_role_and_a_layer(name, role, layer):
    assert (role_of(name), layer_of(name)) == (role, layer)
