import pkgutil

from utils.hparams import hparams, set_hparams

set_hparams()
pkgutil.resolve_name(hparams["task_cls"]).start()
