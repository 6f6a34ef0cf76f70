import pytest
import torch

import manifold_sae as ms
from manifold_sae.saes.base import list_trainable_architectures
from manifold_sae.saes.batchtopk import BatchTopK
from manifold_sae.saes.gated import Gated
from manifold_sae.saes.hooks import Step
from manifold_sae.saes.topk import TopK


@pytest.mark.parametrize("arch", list_trainable_architectures())
@pytest.mark.pitfall("units")
@pytest.mark.pitfall("resuming")
@pytest.mark.slow
def test_check_sae_accepts_every_architecture(arch):
    ms.check_sae(arch)


@pytest.mark.slow
def test_check_sae_accepts_mixed_group_sizes_with_keep():
    ms.check_sae("grouped", sizes=(1, 3, 5), keep=2)


def test_check_sae_accepts_oracle():
    ms.check_sae(ms.load_world("tiny", seed=0).oracle_sae())


def train_briefly(cls):
    return ms.train(ms.load_world("tiny", seed=0), cls, samples=2048, progress=False)


def test_check_sae_rejects_batch_dependent_code():
    class BatchDependent(BatchTopK):
        arch = "batch_dependent"

        def code(self, u):
            return self.training_code(u, Step(0, 0.0))

    with pytest.raises(ms.UserError, match=r"'batch_dependent' fails.*depend on its batch"):
        ms.check_sae(train_briefly(BatchDependent))


def test_check_sae_rejects_nonlinear_decoder():
    class NonlinearDecoder(TopK):
        arch = "nonlinear_decoder"

        def decode(self, codes):
            return super().decode(codes).relu()

    reference = train_briefly(TopK)
    nonlinear = NonlinearDecoder(reference.spec)
    nonlinear.load_state_dict(reference.state_dict())
    with pytest.raises(ms.UserError, match="decode must be"):
        ms.check_sae(nonlinear)


@pytest.mark.slow
def test_check_sae_rejects_unsaved_state():
    class UnsavedState(TopK):
        arch = "unsaved_state"
        gain = 1.0

        def code(self, u):
            codes = super().code(u)
            return codes.with_values(codes.values * self.gain)

        def train_step(self, x, step):
            self.gain *= 0.999
            return super().train_step(x, step)

    with pytest.raises(ms.UserError, match="saving and loading"):
        ms.check_sae(train_briefly(UnsavedState))
    with pytest.raises(ms.UserError, match="resumed run"):
        ms.check_sae(UnsavedState)


@pytest.mark.slow
def test_check_sae_rejects_bias_missing_from_in_input_units():
    class Unscaled(Gated):
        arch = "unscaled"
        in_input_units = ("b_enc",)

    with pytest.raises(ms.UserError, match="in_input_units"):
        ms.check_sae(Unscaled)


@pytest.mark.slow
def test_check_sae_rejects_l0_below_target():
    class LowL0(TopK):
        arch = "low_l0"
        l0 = 3

    with pytest.raises(ms.UserError, match="L0 must be within 5% of the 4"):
        ms.check_sae(LowL0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.nn.Linear(2, 2),), "takes an SAE"),
        ((ms.LinearSAE,), "a subclass with `arch`"),
        (("topk", torch.zeros(2, 2)), "with a trained SAE"),
        (("topq",), "did you mean 'topk'"),
    ],
)
def test_check_sae_reports_invalid_arguments(arguments, message):
    with pytest.raises(ms.UserError, match=message):
        ms.check_sae(*arguments)
