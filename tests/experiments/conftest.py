import sys

from support import ROOT

sys.path.insert(0, str(ROOT / "experiments"))
