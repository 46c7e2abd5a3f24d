"""`python -m frontend.cudnn` puts this folder on the path, so that the processes which a program starts get us too."""

import sys

import frontend.cudnn

del sys.modules[__name__]
frontend.cudnn.install()
