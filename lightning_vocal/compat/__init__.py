"""The private names of Lightning and PyTorch that the package uses, and its patches of Lightning.

When a release of either moves one, tests/compat/test_internals.py names it.
"""

# First, so that a release that is too old is named before anything is found missing from it.
from lightning_vocal.compat.packages import PortableCallback, defines, is_instance, lightning_class

# isort: split
from lightning_vocal.compat.callbacks import (
    callbacks_of,
    drop_callback,
    put_callback_first,
    put_callback_last,
    save_unless_due,
    sort_callbacks,
)
from lightning_vocal.compat.ddp import (
    broadcast_from_rank_zero,
    buffers_of_rank_zero,
    copy_state_from_rank_zero,
    ddp_options,
    sync_buffers_now,
    wrap_in_ddp,
)
from lightning_vocal.compat.evaluation import (
    batch_to_device,
    count_items_in_floats,
    eval_loaders,
    has_curves,
    is_sequential,
    loader_with,
    log_agreed,
    logged_by_others,
    splits_loaders,
)
from lightning_vocal.compat.fsdp import (
    forget_forwards,
    gathered_dtype,
    materialize,
    prepare_for_inference,
    reshard,
    shard_average,
    unsharded,
    weight_averagers,
)
from lightning_vocal.compat.patches import Patches
from lightning_vocal.compat.training import (
    call_before_optimizer_step,
    count_update,
    has_optimizer_hook,
    leave_resumed_epoch,
    lerp_each,
    logger_step,
    loops_at_step,
    missed_validation,
    restart_train_loaders,
    resume_from,
    save_and_requeue,
    save_by_the_clock,
    scale_each,
    set_logger_step,
    step_scheduler,
    train_loaders,
    undo_compile,
    validate_if_due,
    validate_now,
    was_stopped,
    write_loop_position,
)
