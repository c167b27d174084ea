from . import bayes as bayes
from . import beliefs as beliefs
from . import causes as causes
from . import markov as markov
from . import vocabulary as vocabulary
