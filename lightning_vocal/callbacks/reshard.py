"""The callback that puts FSDP2 back in order after evaluation."""

from lightning.pytorch import LightningModule, Trainer

from lightning_vocal.compat import PortableCallback, prepare_for_inference, reshard, weight_averagers


class FSDPReshard(PortableCallback):
    """Leaves every FSDP2 module sharded, and ready to train, after validation, test and predict.

    FSDP2 tidies up in the backward pass. After a forward with none, the root's parameters stay whole, so that
    an edit to them is lost; the forward stays on record, which can hang the next step; and if it was the
    first and ran under `inference_mode`, the model can no longer be trained. Without FSDP2 this does nothing.
    """

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        if weight_averagers(trainer):  # they read every parameter, and a frozen network is still gathered
            reshard(pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        prepare_for_inference(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        reshard(pl_module)

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_exception = on_validation_end  # type: ignore[assignment]
    # Also before the module's own hooks of these names, where an average's weights are swapped back.
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = on_validation_end
