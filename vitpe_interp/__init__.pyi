from .config import HookedViTConfig as HookedViTConfig
from .config import Preprocessing as Preprocessing
from .errors import NotApplicableError as NotApplicableError
