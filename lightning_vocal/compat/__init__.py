"""The private names of Lightning and PyTorch that the package uses, and its patches of Lightning.

When a release of either moves one, tests/compat/test_internals.py names it.
"""

from lightning_vocal.compat.callbacks import (
    EarlyCallback,
    callbacks_of,
    drop_callback,
    put_callback_first,
    save_now,
    saves_each_epoch,
)
from lightning_vocal.compat.ddp import (
    broadcast_from_rank_zero,
    copy_state_from_rank_zero,
    ddp_options,
    has_comm_state,
    is_norm,
    without_buffer_sync,
    wrap_in_ddp,
)
from lightning_vocal.compat.evaluation import (
    batch_to_device,
    eval_loaders,
    is_sequential,
    loader_with,
    log_agreed,
    splits_loaders,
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
from lightning_vocal.compat.patches import Patches
from lightning_vocal.compat.training import (
    call_before_optimizer_step,
    count_update,
    has_optimizer_hook,
    leave_resumed_epoch,
    lerp_each,
    logger_step,
    restart_train_loaders,
    resume_from,
    save_by_the_clock,
    scale_each,
    set_last_batch,
    set_logger_step,
    step_scheduler,
    train_loaders,
    uncount_batch,
    undo_compile,
    validate_if_due,
    validate_now,
    write_loop_position,
)
