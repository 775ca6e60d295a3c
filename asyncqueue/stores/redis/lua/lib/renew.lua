-- Extends the locks that are still held, each job's by its own token.
-- Returns their ids and records, and the indexes of the lost ones.

--#include record

local function renew(ids, tokens, lease)
  local records, lock_end = records_of(ids), text(now + lease)
  local locks, held, lost = {}, {}, {}
  for i, id in ipairs(ids) do
    local job = parse(id, records[i])
    if job and job.state == ACTIVE and job.holder == tokens[i] then
      local size = #held
      locks[size + 1], locks[size + 2] = lock_end, lock_entry(job)
      held[size + 1], held[size + 2] = id, records[i]
    else
      lost[#lost + 1] = i
    end
  end
  bulk('ZADD', K.active, locks)
  return held, lost
end
