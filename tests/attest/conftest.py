import sys
from pathlib import Path

# The mock hardware is a module, because served enclaves import it too.
sys.path.insert(0, str(Path(__file__).parent))
