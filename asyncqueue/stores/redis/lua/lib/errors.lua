-- K.errors has a job's latest errors, one on each line and the newest first: "attempt time JSON".

function Errors.add(job, failure)
  local lines = job.attempts .. ' ' .. NOW .. ' ' .. failure .. '\n'
    .. (redis.call('HGET', K.errors, job.id) or '')
  local stop = 0
  for _ = 1, Contract.MAX_ERRORS do
    stop = string.find(lines, '\n', stop + 1, true) or stop
  end
  redis.call('HSET', K.errors, job.id, string.sub(lines, 1, stop))
end

-- The newest line; false if there is none.
function Errors.latest(id)
  local lines = redis.call('HGET', K.errors, id)
  return lines and string.sub(lines, 1, string.find(lines, '\n', 1, true) or 0)
end
