"""The code behind `scripts/chaos`.

plan       the seeded list of faults
stores     each store's servers, and the harm that can be done to them
workload   the app that the workers run
producer   the jobs, and the process that enqueues them
processes  workers and producers that start in milliseconds
storm      what each fault does
records    what the processes write down, outside the store
audit      the verdict on each job
promises   the verdict on limits, keys, limiters and workflows
trial      one store's run, from its servers' start to its report
recovery   how long a worker's death and a silent connection loss hold a job up
"""
