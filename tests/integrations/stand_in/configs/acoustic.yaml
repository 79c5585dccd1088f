# With the files around it, a stand-in for DiffSinger at 753b7cc: the names that we use, and the habits that matter.
task_cls: training.acoustic_task.AcousticTask
binarizer_cls: preprocessing.AcousticBinarizer
binarization_args: {}
vocoder: NsfHifiGAN
val_with_vocoder: true
audio_sample_rate: 44100
audio_num_mel_bins: 128
hop_size: 512
fft_size: 2048
win_size: 2048
fmin: 40
fmax: 16000
mel_base: e
