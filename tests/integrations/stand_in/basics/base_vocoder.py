class BaseVocoder:
    pass
