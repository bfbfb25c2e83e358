from moco_nb.targets.legalizer import Rules

legalize = Rules()
