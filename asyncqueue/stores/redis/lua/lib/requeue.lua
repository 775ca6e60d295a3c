-- Taking from the front of a lane, and putting a job back a little way in.

--#include lanes

-- Removes the first `count` of a lane's peeked entries, and returns their jobs.
local function pop(lane, entries, count)
  if count == 0 then return {} end
  redis.call('ZREMRANGEBYLEX', K.waiting, '[' .. entries[1], '[' .. entries[count])
  local ids, lanes, positions, id_start = {}, {}, {}, #lane + 14
  for i = 1, count do
    ids[i], lanes[i] = string.sub(entries[i], id_start), lane
    positions[i] = string.sub(entries[i], id_start - 12, id_start - 1)
  end
  return load_indexed(ids, lanes, WAITING, positions)
end

-- Puts a job behind the first offset + 1 of its lane. Those are taken off and pushed back in front
-- with it, so the cost follows the offset and not the lane's length.
local function put_behind(job, offset)
  local entries = offset > 0 and peek(job.lane, offset + 2) or {}
  if not entries[offset + 2] then return line_up({job}) end
  local jobs = pop(job.lane, entries, offset + 1)
  jobs[#jobs + 1] = job
  line_up(jobs, true)
end
