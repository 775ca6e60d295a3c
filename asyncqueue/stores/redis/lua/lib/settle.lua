-- Recording outcomes. Each is one argument, of fields that end in NUL, and then the result:
--
--   id token verdict amount refund waited note error | result
--
-- The amount is the retention, the delay or the offset, by verdict.

--#include finished
--#include locks
--#include requeue

local MAX_ERRORS, HISTORY_MINUTES = 20, 1440

-- K.errors holds one line for each, newest first: attempt, time and JSON.
local function add_error(job, failure)
  local lines = job.attempts .. ' ' .. NOW .. ' ' .. failure .. '\n'
    .. (redis.call('HGET', K.errors, job.id) or '')
  local stop = 0
  for _ = 1, MAX_ERRORS do
    stop = string.find(lines, '\n', stop + 1, true) or stop
  end
  redis.call('HSET', K.errors, job.id, string.sub(lines, 1, stop))
end

-- K.history is a ring with one field for each minute of the day.
local function add_history(completed, failed, retried, waited)
  if completed + failed + retried == 0 then return end
  local minute = math.floor(now / 60000)
  local slot = text(minute % HISTORY_MINUTES)
  local old = redis.call('HGET', K.history, slot)
  if old then
    local its_minute, a, b, c, d = struct.unpack('>ddddd', old)
    if its_minute == minute then
      completed, failed, retried, waited = completed + a, failed + b, retried + c, waited + d
    end
  end
  local sample = struct.pack('>ddddd', minute, completed, failed, retried, waited)
  redis.call('HSET', K.history, slot, sample)
end

-- Returns the ids of the outcomes that it applied, and of those that it rejected.
local function settle(first, worker)
  local ids = {}
  for at = first, #ARGV do
    ids[at - first + 1] = struct.unpack('s', ARGV[at])
  end
  local records = records_of(ids)

  local held, settled, rejected, results = {}, {}, {}, {}
  local completed, failed, later, again, released = {}, {}, {}, {}, {}
  local retried, total_wait = 0, 0
  for i = 1, #ids do
    local outcome = ARGV[first + i - 1]
    local id, token, verdict, amount, refund, waited, note, failure, result =
      struct.unpack('ssssssss', outcome)
    local job = parse(id, records[i])
    if not job or job.state ~= ACTIVE or job.holder ~= token then
      rejected[#rejected + 1] = id
    else
      held[#held + 1], settled[#settled + 1], job.note = job, id, note
      if failure ~= '' then add_error(job, failure) end
      if refund ~= '' then job.attempts = text(job.attempts - 1) end
      if verdict == 'complete' or verdict == 'fail' then
        job.keep, total_wait = amount, total_wait + waited
        local list = verdict == 'complete' and completed or failed
        list[#list + 1] = job
        if result <= #outcome then
          results[#results + 1] = id
          results[#results + 1] = string.sub(outcome, result)
        end
      elseif verdict == 'release' then
        released[#released + 1] = job
      else
        if refund == '' then retried, total_wait = retried + 1, total_wait + waited end
        job.offset = verdict == 'requeue' and tonumber(amount)
        job.ready_at = job.offset and NOW or text(now + amount)
        table.insert(job.ready_at == NOW and again or later, job)
      end
    end
  end

  unlock(held)
  bulk('HSET', K.results, results)
  finish(completed, COMPLETED)
  finish(failed, FAILED)
  schedule(later)
  for _, job in ipairs(again) do
    -- While a requeued job waits, its holder is who should pass over it, how, and until when.
    if job.offset then job.holder = worker .. ' ' .. job.offset .. ' 0' end
    put_behind(job, job.offset or 0)
  end
  line_up(released, true)
  add_history(#completed, #failed, retried, total_wait)
  return settled, rejected
end
