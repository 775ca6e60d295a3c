-- Adding jobs. Each takes two arguments: a header, and its payload if that is too large to ride in
-- the record. The header is: id NUL lane NUL delay NUL at NUL task NUL meta NUL payload.

--#include lanes

local function meta_of(job)
  return string.match(job.body, '^%Z*%z%Z*%z(%Z*)')
end

-- Returns, for each job, 1 if it is the caller's, and whether a worker needs to hear of any.
local function insert(first, last)
  local jobs, ids = {}, {}
  for at = first, last, 2 do
    local id, lane, delay, due, rest = struct.unpack('ssss', ARGV[at])
    local job = new_job(id, lane, NOW .. '\0' .. string.sub(ARGV[at], rest))
    due = due == '' and now + delay or tonumber(due)
    if due > now then job.ready_at = text(due) end
    jobs[#jobs + 1], ids[#ids + 1] = job, id
  end

  local records, added = records_of(ids), {}
  local created, ready, later, payloads = {}, {}, {}, {}
  for i, job in ipairs(jobs) do
    if records[i] or added[job.id] then
      local existing = added[job.id] or parse(job.id, records[i])
      created[i] = existing and meta_of(existing) == meta_of(job) and 1 or 0
    else
      created[i], added[job.id] = 1, job
      table.insert(job.ready_at == '' and ready or later, job)
      local payload = ARGV[first + 2 * i - 1]
      if payload ~= '' then
        payloads[#payloads + 1] = job.id
        payloads[#payloads + 1] = payload
      end
    end
  end

  bulk('HSET', K.payloads, payloads)
  line_up(ready)
  if not later[1] then return created, ready[1] ~= nil end
  -- Workers already sleep until the earliest due time, so only an earlier one is news.
  local earliest = redis.call('ZRANGE', K.scheduled, '0', '0')[1]
  schedule(later)
  return created, ready[1] ~= nil or redis.call('ZRANGE', K.scheduled, '0', '0')[1] ~= earliest
end
