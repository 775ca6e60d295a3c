-- A job's record is one value in K.jobs, of fields that each end in NUL. decoding.py reads it too.
--
--   state+flags attempts position ready_at started_at since extra note lane | body
--
-- The body is enqueued_at, task, meta and payload. An empty ready_at stands for enqueued_at.
-- `since` is when the job entered its state; if it is empty, that was its start or its enqueue.
-- What `extra` holds depends on the state:
--
--   active    the lock's `token`
--   waiting   its `pass_over`, if it was requeued; see requeue.lua
--   finished  its `finished_at`, if it finished in another queue; otherwise that is `since`

function Records.new(id, lane, body)
  return {
    id = id, state = State.WAITING, flags = '', attempts = '0', position = '', ready_at = '',
    started_at = '', since = '', token = '', pass_over = '', finished_at = '', note = '',
    lane = lane, body = body,
  }
end

-- Stands in for a job whose record is lost. It has no task, so the worker that claims it fails it.
-- Its flags see to it that any details of the lost job are dealt with.
function Records.placeholder(id, lane)
  local job = Records.new(id, lane or Lanes.DEFAULT, NOW .. '\0\0\0')
  job.position, job.flags, job.is_lost = '000000000000', Flag.WITH_DETAILS, true
  return job
end

-- Returns nil for a record that is missing or garbled.
function Records.parse(id, record)
  local ok, state, attempts, position, ready_at, started_at, since, extra, note, lane, body_at
    = pcall(struct.unpack, 'sssssssss', record)
  if not ok or state == '' or lane == '' or not tonumber(attempts)
    or (#position ~= Lanes.POSITION_SIZE and #position ~= Lanes.FRACTIONAL_POSITION_SIZE)
  then
    return nil
  end
  local flags = ''
  if #state > 1 then state, flags = string.sub(state, 1, 1), string.sub(state, 2) end
  return {
    id = id, state = state, flags = flags, attempts = attempts, position = position,
    ready_at = ready_at, started_at = started_at, since = since,
    token = state == State.ACTIVE and extra or '',
    pass_over = state == State.WAITING and extra or '',
    finished_at = extra ~= '' and state ~= State.ACTIVE and tonumber(extra) and extra or '',
    note = note, lane = lane, body = string.sub(record, body_at),
  }
end

function Records.read(ids)
  return ids[1] and redis.call('HMGET', K.jobs, unpack(ids)) or {}
end

function Records.load(id)
  return Records.parse(id, redis.call('HGET', K.jobs, id))
end

-- The jobs behind an index's entries. An entry that its job has outlived is dropped.
-- An id may have been enqueued again after its record was lost, which only its position shows.
function Records.load_indexed(ids, state, positions, lane)
  local jobs, records = {}, Records.read(ids)
  for i = 1, #ids do
    local job = Records.parse(ids[i], records[i])
    if not job then
      jobs[#jobs + 1] = Records.placeholder(ids[i], lane)
    elseif job.state == state and job.position == positions[i] then
      jobs[#jobs + 1] = job
    end
  end
  return jobs
end

function Records.pack(job)
  return job.state .. job.flags .. '\0' .. job.attempts .. '\0' .. job.position .. '\0'
    .. job.ready_at .. '\0' .. job.started_at .. '\0' .. job.since .. '\0'
    .. job.token .. job.pass_over .. job.finished_at .. '\0' .. job.note .. '\0' .. job.lane .. '\0'
    .. job.body
end

-- Returns what it wrote: id, record, id, record...
function Records.save(jobs)
  local fields = {}
  for i = 1, #jobs do
    fields[2 * i - 1], fields[2 * i] = jobs[i].id, Records.pack(jobs[i])
  end
  Util.bulk('HSET', K.jobs, fields)
  return fields
end

-- Returns enqueued_at, task and meta. They are nil if the body is damaged.
function Records.describe(job)
  return string.match(job.body, '^(%Z*)%z(%Z*)%z(%Z*)')
end

function Records.ready_at(job)
  return tonumber(job.ready_at) or tonumber(string.match(job.body, '^%d*')) or now
end

function Records.since(job)
  return tonumber(job.since) or job.state == State.ACTIVE and tonumber(job.started_at)
    or tonumber(string.match(job.body, '^%d*')) or 0
end

function Records.finished_at(job)
  return job.finished_at ~= '' and job.finished_at or job.since
end

-- Replaces the payload that is kept apart from a job's record. Empty stands for none.
function Records.set_large_payload(job, payload)
  if payload ~= '' then
    redis.call('HSET', K.payloads, job.id, payload)
  else
    redis.call('HDEL', K.payloads, job.id)
  end
end
