#!lua flags=allow-oom
-- Appends to journals. It runs on a full server, where workflows must still get to their ends.
--
-- In:  for each entry: job, topic, id, token, finished_too, limit and time, each ending in NUL and
--      empty if not given; and then its data
-- Out: for each, what `Appended` lists

local journals, grown = {}, {}

-- The job, with its journal's `number` and the `topics` met so far; nil if there is no such job.
local function journal_of(id)
  if not journals[id] then
    local job = Records.load(id)
    journals[id] = job and {job = job, number = Journal.number(job), topics = {}}
  end
  return journals[id]
end

local function append(request)
  local job_id, name, id, token, finished_too, limit, at, data_at =
    struct.unpack('sssssss', request)
  local journal = journal_of(job_id)
  if not journal then return 'missing' end
  local job = journal.job
  if token ~= '' and job.token ~= token then return 'unlocked' end
  local topic = journal.topics[name] or Journal.topic(journal.number, name)
  if Journal.has_entry(topic, id) then return 'repeated' end
  if finished_too == '' and State.is_final(job.state) then return 'finished' end
  if topic.length >= (tonumber(limit) or math.huge) then return 'full' end

  if not journal.number then
    journal.number = Journal.create(job)
    topic = Journal.topic(journal.number, name)
  end
  Journal.append(topic, id, string.sub(request, data_at), tonumber(at) or now)
  journal.topics[name] = topic
  if not journal.has_grown then journal.has_grown, grown[#grown + 1] = true, job end
  return 'added'
end

local answers = {}
for i, request in ipairs(ARGV) do answers[i] = append(request) end
for _, job in ipairs(grown) do Suspension.review(job) end
Signals.send()
return answers
