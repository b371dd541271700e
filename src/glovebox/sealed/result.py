from glovebox.sealed.arrays import begin_result  # TEMPORARY

__all__ = ["begin_result"]
