"""Every private name of Lightning and PyTorch that the package uses, in a file for each purpose.

When a release of either moves one, tests/compat/test_internals.py names it.
"""

from lightning_vocal.compat.callbacks import (
    EarlyCallback,
    callbacks_of,
    drop_callback,
    put_callback_first,
    save_by_the_clock,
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
from lightning_vocal.compat.launch import (
    explain_mixed_imports,
    hide_broken_mpi,
    send_with_weights,
    undo_compile,
)
from lightning_vocal.compat.monitors import ValidationLog
from lightning_vocal.compat.progress_bar import compact_progress_bar
from lightning_vocal.compat.resume import (
    leave_resumed_epoch,
    restart_train_loaders,
    resume_from,
    train_loaders,
    validate_if_due,
    validate_now,
    write_loop_position,
)
from lightning_vocal.compat.updates import (
    call_before_optimizer_step,
    count_update,
    has_optimizer_hook,
    lerp_each,
    scale_each,
    set_last_batch,
    set_logger_step,
    step_scheduler,
    uncount_batch,
)
