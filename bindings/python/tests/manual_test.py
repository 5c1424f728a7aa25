import re
from pathlib import Path

from support import Case


class ManualTest(Case):
    def test_its_code_runs(self):
        page = Path("docs/python.md").read_text()
        blocks = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
        self.assertTrue(blocks)
        for block in blocks:
            self.run_program(block)
