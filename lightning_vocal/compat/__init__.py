"""Every private name of Lightning and PyTorch that the package uses, in a file for each purpose.

When a release of either moves one, tests/compat/test_internals.py names it.
"""

from lightning_vocal.compat.callbacks import (
    EarlyCallback,
    callbacks_of,
    drop_callback,
    put_callback_first,
    saves_by_the_clock,
)
from lightning_vocal.compat.ddp import (
    broadcast_from_rank_zero,
    buffers_of_rank_zero,
    copy_state_from_rank_zero,
    ddp_options,
    wrap_in_ddp,
)
from lightning_vocal.compat.evaluation import (
    batch_to_device,
    eval_loaders,
    loader_with,
    log_reduced,
    opening_eval_loaders_in,
    overriding,
    preparing_eval_loaders,
    splits_loaders,
    validating_together,
)
from lightning_vocal.compat.fsdp import (
    clear_forward_state,
    convert_batch_norms,
    has_gathered,
    initialize_as_root,
    is_initialized,
    materialize,
    no_reshard_after_forward,
    set_data_parallel_size,
)
from lightning_vocal.compat.resume import (
    leave_resumed_epoch,
    restart_train_loaders,
    train_loaders,
    validate_if_due,
    write_loop_position,
)
from lightning_vocal.compat.updates import (
    call_before_optimizer_step,
    count_update,
    lerp_each,
    logger_step,
    scale_each,
    set_last_batch,
    set_logger_step,
    uncount_batch,
)
