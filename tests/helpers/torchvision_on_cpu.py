"""Importing this lets torchvision be imported beside a build of PyTorch that its own operators were not built for.

Its classifiers, and timm's, need none of those.
"""

import sys
from types import ModuleType

sys.modules.setdefault("torchvision._meta_registrations", ModuleType("torchvision._meta_registrations"))
