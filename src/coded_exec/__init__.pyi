from .cluster import Cluster as Cluster
from .codes.layout import LinearCode as LinearCode
from .errors import AccuracyError as AccuracyError
from .errors import CodedExecError as CodedExecError
from .errors import JobTimeout as JobTimeout
from .errors import NotEnoughWorkers as NotEnoughWorkers
from .files.matrices import read_matrix as read_matrix
from .matrix import CodedMatrix as CodedMatrix
from .models.distributions import BiModal as BiModal
from .models.distributions import Empirical as Empirical
from .models.distributions import Exponential as Exponential
from .models.distributions import Pareto as Pareto
from .models.distributions import Weibull as Weibull
from .models.service import ServiceModel as ServiceModel
from .models.stragglers import Stragglers as Stragglers
from .records import Record as Record
from .records import read_log as read_log
from .scheduling.policies import After as After
from .scheduling.policies import Immediately as Immediately
from .scheduling.policies import Speculative as Speculative
from .simulation.simulator import simulate as simulate

__version__: str
