"""The code behind `scripts/chaos`.

plan      the seeded list of faults
workload  the jobs, their handler, and the producer
storm     the servers and processes, and what each fault does to them
audit     the ledger's verdict
recovery  how long a worker's death and a silent connection loss hold a job up
"""
