"""One job on several hosts. Ray places them, carries their exchanges and notices their loss.

Each host runs an ordinary job, whose workers park every so many steps for `Exchange.meet`. Only driver.py, cluster.py
and host.py import Ray.
"""
