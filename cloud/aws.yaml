# The firewall and the roles that cluster.yaml uses, as a CloudFormation stack. Left to itself, Ray would open SSH to
# the world and give the head all of EC2 and S3.
AWSTemplateFormatVersion: "2010-09-09"
Description: Firewall and roles for a raybat cluster, in the default VPC

Parameters:
  Bucket:
    Type: String
    Description: The one bucket that the nodes may use
  SshFrom:
    Type: String
    Description: Your own address or network, such as 203.0.113.7/32
    AllowedPattern: '(\d{1,3}\.){3}\d{1,3}/(1[6-9]|2\d|3[0-2])'

Resources:
  Firewall:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: raybat nodes
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: !Ref SshFrom}
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: !GetAtt Firewall.GroupId
      SourceSecurityGroupId: !GetAtt Firewall.GroupId
      IpProtocol: "-1"

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]
  OneBucket:
    Type: AWS::IAM::Policy
    Properties:
      PolicyName: one-bucket
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["s3:ListBucket", "s3:GetBucketLocation"]
            Resource: !Sub "arn:aws:s3:::${Bucket}"
          - Effect: Allow
            Action: ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
            Resource: !Sub "arn:aws:s3:::${Bucket}/*"
  Autoscaling:
    Type: AWS::IAM::Policy
    Properties:
      PolicyName: autoscaling
      Roles: [!Ref HeadRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["ec2:Describe*", "ec2:RunInstances"]
            Resource: "*"
          - Effect: Allow
            Action: "ec2:CreateTags"
            Resource: "*"
            Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
          - Effect: Allow
            Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
            Resource: "*"
            Condition: {StringEquals: {"aws:ResourceTag/ray-cluster-name": raybat}}
          - Effect: Allow
            Action: "iam:PassRole"
            Resource: !GetAtt WorkerRole.Arn
          - Effect: Allow  # an account's first spot request needs this role
            Action: "iam:CreateServiceLinkedRole"
            Resource: "*"
            Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: raybat-head, Path: /, Roles: [!Ref HeadRole]}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: raybat-worker, Path: /, Roles: [!Ref WorkerRole]}

Outputs:
  SecurityGroupId:
    Value: !GetAtt Firewall.GroupId
