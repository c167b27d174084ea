from . import algorithms as algorithms
from . import causes as causes
from . import coins as coins
from . import comparing as comparing
from . import decomposition as decomposition
from . import dyck as dyck
from . import heads as heads
from . import hypotheses as hypotheses
