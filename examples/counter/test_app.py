"""An ordinary test, which passes. `brownout audit` finds the missing sync while it runs."""

import tempfile
import unittest
from pathlib import Path

import app


class SaveTest(unittest.TestCase):
    def test_the_last_count_is_kept(self):
        with tempfile.TemporaryDirectory() as directory:
            app.save(directory, 1)
            app.save(directory, 2)
            self.assertEqual(Path(directory, "count").read_text(), "2\n")
