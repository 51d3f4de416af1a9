import pytest

from ampify.core.analysis.graph import analyse
from ampify.core.formats.folders import load_program
from ampify.core.ir.ports import is_gradient

from support.paths import SAMPLES
from support.training import convert_fixture, original


def test_an_inference_program_has_no_anatomy(format):
    assert analyse(load_program(SAMPLES / "loop" / format)[1]) is None


def test_the_loss_and_the_stages_are_found(format):
    graph = analyse(original("adam", format))
    assert graph.loss.producer.kind == "mean"
    assert len(graph.backward) == 14
    assert {op.kind for op in graph.update} <= {"adam", "full"}
    assert [rate.name for rate in graph.rates] == ["learning_rate_0"]
    assert set(graph.parameters[0].state) == {"moment1", "moment2", "beta1_pow", "beta2_pow"}


@pytest.mark.parametrize("name", ["encoder", "cnn_train", "irregular", "shared_table"])
def test_each_gradient_op_has_a_forward_op_of_its_own(name, format):
    graph = analyse(original(name, format))
    pairs = {op: graph.forward_of[op] for op in graph.backward if is_gradient(op)}
    assert len(set(pairs.values())) == len(pairs)
    for op, forward in pairs.items():
        assert op.kind == f"{forward.kind}_grad"
        assert all(
            op.inputs[port] == forward.inputs[port] for port in op.inputs.keys() & {"x", "y"}
        )


def test_raw_gradients_come_before_clipping_and_decay(format):
    graph = analyse(original("sgd_sparse_clip", format))
    assert all(is_gradient(p.gradient.producer) for p in graph.parameters)
    assert len({p.gradient for p in graph.parameters}) == 7
    assert {op.kind for op in graph.decay} - {"full"} == {"scale", "add_n"}
    assert {"squared_l2_norm", "sqrt"} <= {op.kind for op in graph.clipping}
    sparse = [p.name for p in graph.parameters if p.is_sparse]
    assert sparse == (["embedding.weight"] if format == "desc" else [])


def test_shared_frozen_and_slowed_parameters_are_told_apart(format):
    graph = analyse(original("irregular", format))
    parameters = {p.name: p for p in graph.parameters}
    assert "fc1.weight" not in parameters
    assert parameters["fc2.weight"].gradient.producer.kind == "add_n"
    assert parameters["fc3.weight"].learning_rate.producer in graph.rate_ops
    assert "accuracy" in {op.kind for op in graph.forward}


def test_each_minimize_has_its_seed(format):
    graph = analyse(original("two_optimizers", format))
    assert len(graph.seeds) == len(graph.rates) == 2
    assert {op.kind for op in graph.optimizers} == {"momentum", "sgd"}


def test_gradients_without_an_optimizer_find_their_parameters(format):
    parameters = analyse(original("no_optimizer", format)).parameters
    assert len(parameters) == 7
    assert all(p.gradient.shape == p.value.shape and not p.optimizer for p in parameters)


def test_loss_scaling_is_recognised(format, tmp_path):
    convert_fixture("ctr", format, tmp_path)
    ours, theirs = analyse(load_program(tmp_path)[1]), analyse(original("already_amp", format))
    assert (ours.scaling.scale.name, theirs.scaling.scale.name) == (
        "ampify.loss_scaling",
        "loss_scaling_0",
    )
    assert ours.loss.producer.kind == theirs.loss.producer.kind == "mean"
