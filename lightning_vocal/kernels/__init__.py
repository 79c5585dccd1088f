"""The inference core's operations: one a file, a Triton kernel beside its plain PyTorch reference.

All of them are private to the package. Activations are channels-last. Sums are float32 whatever the
operands are, and are taken in an order that depends on neither the batch nor the run.
"""

from lightning_vocal.kernels.launch import INSTALLED, INTERPRETED, Op
from lightning_vocal.kernels.ops.conv2d import conv2d
from lightning_vocal.kernels.ops.conv_pool import conv_pool, convolve, pool
from lightning_vocal.kernels.ops.instance_norm import EPSILON, instance_norm
from lightning_vocal.kernels.ops.lstm import lstm
from lightning_vocal.kernels.ops.packed_conv2d import PackedConv2d, can_pack
from lightning_vocal.kernels.ops.stats_pool import stats_pool
from lightning_vocal.kernels.ops.winograd import WinogradConv2d
