import copy

import pytest
import torch
from lightning.pytorch import Callback

from lightning_vocal import Clip, SVSValidation
from lightning_vocal.checkpoints import generator_state
from tests.gan.resuming import SaveEverywhere
from tests.gan.toys import Loader, Toy, assert_close, batches, fit, make_trainer, plain_loop, weights

DATA = batches([3] * 4)


class Listening(Toy):
    def __init__(self, **options):
        super().__init__(**{"ema_decay": 0.7} | options)
        self.seen = []

    def synthesize(self, batch):
        self.seen.append(weights(self.generator))
        return [Clip(audio.repeat(400), 16000) for audio in self.generate(batch)]

    def predict_step(self, batch):
        return weights(self.generator)


def test_synthesize_sees_the_average_and_training_does_not():
    module, callback = Listening(), SVSValidation(logged_samples=0, on_error="raise")
    trainer = fit(module, DATA, batches([1]), val_check_interval=2, callbacks=callback)
    trainer.test(module, Loader(batches([1])), verbose=False)
    (predicted,) = trainer.predict(module, Loader(batches([1])))
    expected = [plain_loop(DATA[:steps], ema_decay=0.7) for steps in (2, 4, 4, 4)]
    assert_close([*module.seen, predicted], expected)
    assert_close(weights(module), plain_loop(DATA))


def test_the_average_stands_still_when_the_generator_does():
    data = copy.deepcopy(DATA)
    data[1]["x"][0, 0] = torch.nan
    fit(module := Listening(), data)
    with module.ema_weights():
        assert_close(weights(module.generator), plain_loop(DATA[:1] + DATA[2:], ema_decay=0.7))


def test_a_checkpoint_saved_during_validation_keeps_both_sets_of_weights_apart(tmp_path):
    fit(Listening(), DATA, batches([1]), callbacks=SaveEverywhere(tmp_path))
    checkpoint = torch.load(tmp_path / "4-validation.ckpt", weights_only=True)
    assert_close(dict(checkpoint["state_dict"]), plain_loop(DATA))
    assert_close(generator_state(checkpoint), plain_loop(DATA, ema_decay=0.7))
    assert_close(generator_state(checkpoint, ema=False)["0.bias"], plain_loop(DATA)["generator.0.bias"])


def test_a_weights_only_checkpoint_carries_the_average_and_the_end_of_the_warm_up(tmp_path):
    options = {"discriminator_start_step": 2, "ema_decay": 0.7}
    fit(Listening(**options), DATA).save_checkpoint(path := tmp_path / "weights.ckpt", weights_only=True)
    loaded, blank = Listening.load_from_checkpoint(path, **options), Listening(**options)
    (predicted,) = make_trainer().predict(blank, Loader(batches([1])), ckpt_path=path)
    with loaded.ema_weights():
        assert_close([predicted, weights(loaded.generator)], [plain_loop(DATA, **options)] * 2)
    assert loaded.adversarial
    assert blank.adversarial
    fit(blank, DATA[:1])  # a new run, after the average was used in inference mode
    assert not blank.adversarial


def test_an_error_in_validation_puts_the_training_weights_back():
    class Fail(Callback):
        def on_validation_epoch_end(self, *_):
            raise KeyError

    with pytest.raises(KeyError):
        fit(module := Listening(), DATA, batches([1]), callbacks=Fail())
    assert_close(weights(module), plain_loop(DATA))


def test_the_average_of_16_bit_weights_moves_in_steps_too_small_for_them(tmp_path):
    before = weights((module := Listening(ema_decay=0.9999)).generator.bfloat16())
    fit(module, DATA, precision="bf16-true").save_checkpoint(path := tmp_path / "half.ckpt")
    moved = generator_state(torch.load(path, weights_only=True))["0.weight"] - before["0.weight"]
    assert 0 < moved.abs().max() < 1e-4


def test_a_compiled_generator_with_tied_weights_is_read_under_its_plain_names(tmp_path):
    module = Listening()
    module.generator.insert(2, module.generator[1])
    plain = module.generator
    module.generator = torch.compile(plain, backend="eager")
    fit(module, DATA).save_checkpoint(path := tmp_path / "tied.ckpt")
    with module.ema_weights():
        assert_close(generator_state(torch.load(path, weights_only=True)), weights(plain), 0)
