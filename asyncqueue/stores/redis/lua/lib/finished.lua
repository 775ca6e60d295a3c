-- Finished jobs. Each state's set holds ids scored by finish time; K.expiry, by retention's end.

--#include record

local FINISHED = {[COMPLETED] = K.completed, [FAILED] = K.failed, [CANCELLED] = K.cancelled}

-- Each job carries its `keep`: milliseconds, or empty for ever.
local function finish(jobs, state)
  local entries, expiries, ends = {}, {}, {}
  for i = 1, #jobs do
    local job = jobs[i]
    job.state, job.finished_at = state, NOW
    entries[2 * i - 1], entries[2 * i] = NOW, job.id
    if job.keep ~= '' then
      ends[job.keep] = ends[job.keep] or text(now + job.keep)
      local size = #expiries
      expiries[size + 1], expiries[size + 2] = ends[job.keep], job.id
    end
  end
  save(jobs)
  bulk('ZADD', FINISHED[state], entries)
  bulk('ZADD', K.expiry, expiries)
end
