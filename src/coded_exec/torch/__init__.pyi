from .parallel import DataParallel as DataParallel
