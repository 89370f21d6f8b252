from nightbench.model.driver import Inventory as Inventory
