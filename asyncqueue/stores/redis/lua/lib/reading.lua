-- Reading jobs and journals for Python. decoding.py's `Found` names a job's parts.

-- An entry counts as at least this many bytes, which bounds the commands of one script.
local LEAST_ENTRY_SIZE = 1024

-- Returns the job's parts, the job if its record is readable, and about how many bytes the parts
-- take. `depth` is 'head', 'result' or 'bodies'.
function Reading.job(id, depth)
  local record = redis.call('HGET', K.jobs, id)
  if not record then return false, nil, 0 end
  local job = Records.parse(id, record)
  local errors = depth == 'bodies' and redis.call('HGET', K.errors, id)
  if depth ~= 'bodies' then errors = Errors.latest(id) end
  local progress = redis.call('HGET', K.progress, id)
  local payload = depth == 'bodies' and redis.call('HGET', K.payloads, id)
  local result = depth ~= 'head' and redis.call('HGET', K.results, id)
  local parts = {id, record, errors, progress, payload, result}
  local size = #record + #(errors or '') + #(progress or '') + #(payload or '') + #(result or '')
  if not job or job.flags == '' then return parts, job, size end

  local suspension = Details.get(job, Flag.SUSPENDED)
  parts[7] = Details.get(job, Flag.PLACE)
  parts[8] = Details.get(job, Flag.OWNER)
  parts[9] = Details.get(job, Flag.SUCCESSOR)
  parts[10] = job.state ~= State.ACTIVE and Flag.has(job, Flag.EXPIRING)
    and redis.call('ZSCORE', K.expiring, id)
  parts[11] = suspension
  if suspension then parts[12] = select(2, Suspension.check(Journal.open(job), suspension)) end
  return parts, job, size + #(suspension or '')
end

-- Reads by id, or by the id of a job that was merged into another.
function Reading.job_or_merged(id, depth)
  local parts, job, size = Reading.job(id, depth)
  local merged_into = not parts and Recent.get(Recent.MERGED .. id)
  if merged_into then return Reading.job(merged_into, depth) end
  return parts, job, size
end

-- Reads a page for each job, topic and first position in a list. Once the reply is large, the pages
-- that are left have no entries. Returns {total, first, the job's state, {entry}} for each, and a
-- table of the journals that were found.
function Reading.pages(list)
  local pages, journals, size = {}, {}, 0
  for at = 1, #list, 3 do
    local id, name, start = list[at], list[at + 1], tonumber(list[at + 2])
    local record = not journals[id] and redis.call('HGET', K.jobs, id)
    if record then
      journals[id] = Journal.open(Records.parse(id, record) or Records.placeholder(id))
    end
    local journal, page = journals[id], {0, 0, false, {}}
    if journal then
      local topic, entries = Journal.topic(journal, name), {}
      start = math.max(start, topic.first)
      for position = start, math.min(start + Contract.BATCH, topic.total) - 1 do
        if size >= Contract.BATCH_BYTES then break end
        local entry = Journal.entry(topic, position)
        entries[#entries + 1], size = entry, size + math.max(#entry, LEAST_ENTRY_SIZE)
      end
      page = {topic.total, topic.first, journal.job.state, entries}
    end
    pages[#pages + 1] = page
  end
  return pages, journals
end
