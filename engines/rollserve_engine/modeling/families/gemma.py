"""Gemma 2, 3 and 4, which also normalize what each part of a layer adds to the residual."""

from torch import Tensor

from ...kernels.interface import Gate
from ...metadata.description import Description, Layer
from ...metadata.roles import Role
from ..layers.attention import SelfAttention
from ..layers.experts import Mixture, router_logits
from ..layers.mlp import Mlp
from ..layers.norm import normalize, normed_residual
from ..program import Scope
from ..sharding import Sharded
from .family import Family

PER_LAYER_INPUTS = "per-layer inputs"


def _branch(scope: Scope) -> Tensor:
    return scope.program.buffer("branch", scope.program.residual.shape[1])


def _project(scope: Scope, name: str, role: Role, x: Sharded) -> Tensor:
    scope.project(name, role, x, branch := _branch(scope))
    return branch


def _add_normed(scope: Scope, layer: Layer, branch: Tensor, scale: float = 1.0) -> None:
    program = scope.program
    normalize(scope, layer.norm, branch[:, None], branch[:, None])
    program.ops.append(program.kernels.add(branch, program.residual, program.rows, scale))


def _add_experts(scope: Scope, layer: Layer, branch: Tensor) -> None:
    """Gemma 4's work beside the MLP, and each side has its own norms."""
    program, router = scope.program, scope / "router"
    normalize(scope / "post_feedforward_layernorm_1", layer.norm, branch[:, None], branch[:, None])
    x, weight = program.normed, router.tensor("scale").float() * branch.shape[1] ** -0.5
    program.ops.append(
        program.kernels.rms_norm(program.residual[:, None], weight, layer.norm.epsilon, x[:, None], program.rows)
    )
    logits, scales = router_logits(router, "proj", x), router.tensor("per_expert_scale")
    x = normed_residual(scope / "pre_feedforward_layernorm_2", layer.norm)
    Mixture().mix(scope / "experts", layer, logits, x, x, accumulate=False, scales=scales)
    normalize(scope / "post_feedforward_layernorm_2", layer.norm, x[:, None], x[:, None])
    program.ops.append(program.kernels.add(x, branch, program.rows))


def _per_layer_input(scope: Scope, index: int) -> Tensor:
    program, gate = scope.program, scope.pack(["per_layer_input_gate"], Role.OTHER)
    own = program.carried[PER_LAYER_INPUTS].narrow(1, index * gate.outputs, gate.outputs)
    gated = program.buffer("per-layer gate", gate.outputs)
    program.ops.append(gate.multiply(program.residual, gated, program.rows))
    program.ops.append(program.kernels.gate(gated, own, gated, program.rows, Gate.TANH_GELU))
    program.ops.append(scope.pack(["per_layer_projection"], Role.OTHER).multiply(gated, _branch(scope), program.rows))
    return _branch(scope)


def _layer(scope: Scope, layer: Layer) -> None:
    attention, mlp = SelfAttention(), Mlp()
    attended = attention.attend(scope, layer, normed_residual(scope / "input_layernorm", layer.norm))
    branch = _project(scope / attention.name, attention.output, Role.ATTENTION_OUTPUT, attended)
    _add_normed(scope / "post_attention_layernorm", layer, branch)

    intermediate = mlp.activate(scope, layer, normed_residual(scope / "pre_feedforward_layernorm", layer.norm))
    branch, last_norm = _project(scope / mlp.name, mlp.down, Role.MLP_DOWN, intermediate), "post_feedforward_layernorm"
    if layer.experts:
        _add_experts(scope, layer, branch)
    if PER_LAYER_INPUTS in scope.program.carried:
        _add_normed(scope / last_norm, layer, branch)
        branch, last_norm = _per_layer_input(scope, scope.layer_index), "post_per_layer_input_norm"
    _add_normed(scope / last_norm, layer, branch, float(scope.tensor("layer_scalar")) if "layer_scalar" in scope else 1)


def _per_layer_inputs(scope: Scope, description: Description) -> None:
    """Gemma 4's small models give each layer an embedding of its own, and a projection of the shared one."""
    if not (width := description.per_layer_input_width):
        return
    program, projection = scope.program, scope.pack(["per_layer_model_projection"], Role.OTHER)
    inputs = program.carried[PER_LAYER_INPUTS] = program.buffer(PER_LAYER_INPUTS, projection.outputs)
    embedded = program.buffer("per-layer embeddings", projection.outputs)
    table = program.pack_vocabulary((scope / "embed_tokens_per_layer").matrix, Role.EMBEDDING)
    program.embed_tokens(table, embedded, width**0.5)
    program.ops.append(projection.multiply(program.residual, inputs, program.rows))
    # Dividing the projection by the root of its inputs' count changes only what the norm's epsilon is worth.
    by_layer, epsilon = inputs.unflatten(1, (-1, width)), description.final_norm.epsilon * projection.inputs
    weight = scope.tensor("per_layer_projection_norm.weight")
    program.ops.append(program.kernels.rms_norm(by_layer, weight, epsilon, by_layer, program.rows))
    program.ops.append(program.kernels.add(embedded, inputs, program.rows, 0.5**0.5))


GEMMA = Family(_layer, before_layers=_per_layer_inputs)
