"""What the compiler made of a program, why, how fast it runs and whether it is right."""

from tensorweld.diagnose.api import explain
from tensorweld.diagnose.explanation import Explanation
from tensorweld.diagnose.faults.api import verify
from tensorweld.diagnose.faults.verification import Verification

__all__ = ["Explanation", "Verification", "explain", "verify"]
