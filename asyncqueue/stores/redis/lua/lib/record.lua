-- A job's record: one value in K.jobs, of fields that each end in NUL. record.py reads it too.
--
--   state attempts position ready_at started_at finished_at holder note lane | body
--
-- The body (enqueued_at, task, meta, payload) never changes, and Lua never looks inside it.

local WAITING, SCHEDULED, ACTIVE, COMPLETED, FAILED, CANCELLED = 'w', 's', 'a', 'd', 'f', 'c'
local DEFAULT_LANE = string.char(101)

local function new_job(id, lane, body)
  return {
    id = id, state = WAITING, attempts = '0', position = '', ready_at = '', started_at = '',
    finished_at = '', holder = '', note = '', lane = lane, body = body,
  }
end

-- Stands in for a job whose record is lost. It has no task, so the worker that claims it fails it.
local function placeholder(id, lane)
  local job = new_job(id, lane or DEFAULT_LANE, NOW .. '\0\0\0')
  job.position = string.rep('0', 12)
  return job
end

-- Returns nil for a record that is missing or garbled.
local function parse(id, record)
  local ok, state, attempts, position, ready_at, started_at, finished_at, holder, note, lane, body =
    pcall(struct.unpack, 'sssssssss', record)
  if not ok or #state ~= 1 or #position ~= 12 or lane == '' or not tonumber(attempts) then
    return nil
  end
  return {
    id = id, state = state, attempts = attempts, position = position, ready_at = ready_at,
    started_at = started_at, finished_at = finished_at, holder = holder, note = note, lane = lane,
    body = string.sub(record, body),
  }
end

local function records_of(ids)
  return ids[1] and redis.call('HMGET', K.jobs, unpack(ids)) or {}
end

-- Returns what it wrote: id, record, id, record...
local function save(jobs)
  local fields = {}
  for i = 1, #jobs do
    local job = jobs[i]
    fields[2 * i - 1] = job.id
    fields[2 * i] = job.state .. '\0' .. job.attempts .. '\0' .. job.position .. '\0'
      .. job.ready_at .. '\0' .. job.started_at .. '\0' .. job.finished_at .. '\0'
      .. job.holder .. '\0' .. job.note .. '\0' .. job.lane .. '\0' .. job.body
  end
  bulk('HSET', K.jobs, fields)
  return fields
end

-- The jobs behind an index's entries. An entry that its job has outlived is dropped.
-- An id may have been enqueued again after its record was lost, which only its position shows.
local function load_indexed(ids, lanes, state, positions)
  local jobs, records = {}, records_of(ids)
  for i = 1, #ids do
    local job = parse(ids[i], records[i])
    if not job then
      jobs[#jobs + 1] = placeholder(ids[i], lanes[i])
    elseif job.state == state and (not positions or job.position == positions[i]) then
      jobs[#jobs + 1] = job
    end
  end
  return jobs
end

-- K.active holds these, scored by the lock's expiry. The padding takes an entry past 64 bytes, so
-- that Redis keeps the set as a skip list. It would otherwise keep up to 128 entries in a flat one,
-- and searching that took a seventh of each job's instructions at concurrency 100.
local LOCK_PADDING = '\0' .. string.rep(' ', 40) .. '\0'

local function lock_entry(job)
  return job.started_at .. '\0' .. job.lane .. LOCK_PADDING .. job.id
end
