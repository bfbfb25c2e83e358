import os

os.environ["MOCO_NB_CHECK_PASSES"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
